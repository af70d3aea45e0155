//! The options of a job, and each scheduler as seen from outside a job and from inside one.
//!
//! This crate is internal and has no stable API. Depend on `sendoff` instead.

mod command;
mod components;
mod environment;
pub mod finding;
pub mod flux;
#[cfg(test)]
mod fuzz;
mod inline;
mod inside;
mod kind;
mod license;
pub mod local;
mod notifications;
mod options;
mod outside;
mod program;
mod scope;
mod script;
mod settings;
pub mod slurm;
pub mod tree;
mod units;
mod validate;

pub use environment::without_parent_job;
pub use inside::{Allocation, AllocationState, AllocationStatus, RankInfo, Requeue};
pub use kind::BackendKind;
pub use license::License;
pub use notifications::{HoldNews, Notifications};
pub use options::{Options, options_of};
pub use outside::{
    Backend, Control, End, Launch, Phase, Queued, Receipt, Report, SchedulerId, Status, Submitted,
};
pub use program::{Program, ROLE_MARKER};
pub use settings::Settings;
pub use slurm::{HELD_BY_USER, Slurm};
pub use units::{Memory, Signal, Span};
