//! The options of a job, and each scheduler as seen from outside a job and from inside one.
//!
//! This crate is internal and has no stable API. Depend on `sendoff` instead.

mod inside;
mod outside;
mod program;
mod settings;

pub use inside::{Allocation, Requeue, Seat, Standing, Verdict};
pub use outside::{Backend, Control, End, Launch, Phase, Queued, Receipt, Report, SchedulerId, Status, Submitted};
pub use program::{Program, ROLE_MARKER};
pub use settings::Settings;
