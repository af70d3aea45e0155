//! The supervisor: one per rank, between the scheduler and the task.
//!
//! It starts the task's processes, catches signals, asks the scheduler what they mean, records how
//! the attempt ended and, as rank 0, commits the outcome or has the job queued again.

mod admission;
mod attempt;
mod claims;
mod clock;
mod conclusion;
mod events;
mod hooks;
mod link;
mod looks;
mod policy;
mod ranks;
mod requeue;
#[cfg(test)]
mod runs;
mod state;
mod unseen_signals;
mod usage;
mod worker;

pub(crate) use admission::next_attempt;
pub(crate) use attempt::main;
