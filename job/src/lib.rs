//! A job in its folder, without its types. Submitters, waiters and supervisors all work through it.
//!
//! There is one type of job, [`StoredJob`], and each module adds the methods of one subject to it.
//! A module calls only those that are listed before it in `docs/architecture.md`.
//!
//! This crate is internal and has no stable API. Depend on `sendoff` instead.

#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod batch;
mod budget;
pub mod build;
mod cancel;
pub mod captured;
pub mod command;
mod control;
mod dependencies;
mod each_result;
pub mod environment;
mod event;
pub mod frozen;
pub mod gc;
mod history;
mod info;
mod items;
pub mod lookup;
mod origins;
mod queue;
mod reconcile;
mod resume;
pub mod rfc3339;
mod spec;
mod stale;
mod state;
mod status;
mod stored;
mod submit;
pub mod template;
pub mod threads;
mod unit;
pub mod value;
pub mod variables;

pub use batch::Batch;
pub use budget::{NextStep, RetryBudget, RetrySubject};
pub use command::{CommandLine, Output};
pub use control::NewJob;
pub use dependencies::Parents;
pub use event::{Event, EventKind};
pub use gc::Garbage;
pub use info::{Info, Paths, Progress, Usage, measured};
pub use items::Encoded;
pub use queue::WAKE_SIGNAL;
pub use reconcile::{TrackedUnit, Waiting, apply, on_change};
pub use spec::{JobSpec, Request, Shape};
pub use state::{Counts, State};
pub use stored::StoredJob;
pub use submit::{Contents, SUPERVISOR_ROLE, Successor, Work, WriteClosure};
pub use unit::UnitView;
