//! The local back end: a small scheduler for one machine that behaves as Slurm does.
//!
//! It has no daemon. Each host's queue is a file, and whoever changes or queries it starts what
//! now fits. A running job has a detached *job monitor*, which stops it when told to, kills what it
//! leaves behind, records its end and starts the next.

mod control;
mod disk;
mod dispatch;
mod inside;
mod job_monitor;
mod outside;
mod queue;
mod report;
mod request;
mod roles;
mod spawn;
#[cfg(test)]
mod tests;
mod variables;

pub use inside::{LentCpus, allocation, lend_slot};
pub use outside::Local;
pub use roles::main;
