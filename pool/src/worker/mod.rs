//! A pool's side inside a job.
//!
//! The hub sends calls with the same needs as a *batch*, to run one after another in one process. The
//! worker gives each batch to an idle task process that it keeps warm, and relays what that reports.

mod call_process;
mod calls;
mod relay;

pub use calls::CALLS_ROLE;
pub use relay::{WorkerConfig, run};
