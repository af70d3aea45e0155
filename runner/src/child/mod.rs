//! The process that runs a task: a job's one item, a worker's items, or a pool's calls.

mod command;
mod outcome;
mod panics;
mod slot;
mod spare;
mod start;
mod supervised;
mod work;

pub(crate) use command::{shield, step};
pub use outcome::{SIGNAL_LAG, await_late_signal, catch, run_body};
pub(crate) use slot::record_failed_attempt;
pub use start::{Reporter, receive, start};
pub(crate) use supervised::main;
pub(crate) use work::LoadedTask;
