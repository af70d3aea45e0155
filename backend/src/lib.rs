//! Each scheduler, as seen from outside a job and from inside one.
//!
//! This crate is internal and has no stable API. Depend on `sendoff` instead.

#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod command;
mod environment;
pub mod finding;
#[allow(clippy::disallowed_methods, reason = "it reads only this host's own files that way")]
mod flux;
#[cfg(test)]
mod fuzz;
mod gridengine;
mod id;
mod inline;
mod inside;
mod kind;
pub mod local;
mod notifications;
mod outside;
mod pbs;
mod program;
pub mod qsub;
mod scope;
mod script;
pub mod slurm;
pub mod start_time;
pub mod tree;
mod wakeup;

pub use environment::{Variables, parse_variables, without_parent_job};
pub use finding::{Finding, Severity};
pub use id::SchedulerId;
pub use inside::{Allocation, AllocationState, AllocationStatus, RankInfo, Warning};
pub use kind::BackendKind;
pub use notifications::{HoldNews, Notifications};
pub use outside::{
    Backend, Control, End, Launch, Phase, Queued, Receipt, Report, Status, Submitted,
};
pub use program::{LOCAL_ROLE, Program, ROLE_MARKER};
pub use script::bash;
pub use sendoff_options::{License, Memory, Numbers, Options, Settings, Signal, Span, options_of};
pub use slurm::{HELD_BY_USER, Slurm, validate, validate_values};
pub use wakeup::Wakeup;
