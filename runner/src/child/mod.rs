//! The process that runs a task: a job's one item, a worker's items, or a pool's calls.

mod command;
mod outcome;
mod own_thread;
mod panics;
mod parent_results;
mod slot;
mod spare;
mod start;
mod supervised;
mod work;

pub use command::add_torch_variables;
pub(crate) use command::{describe_for_debugging, shield, step, tasks_of_own_steps};
pub use outcome::{SIGNAL_LAG, await_late_signal, catch, run_body};
pub(crate) use own_thread::note_first_thread;
pub use own_thread::{needs_own_thread, on_own_thread};
pub(crate) use slot::record_failed_attempt;
pub use start::{Reporter, receive, start};
pub(crate) use supervised::main;
pub(crate) use work::LoadedTask;
