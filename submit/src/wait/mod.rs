//! The one engine behind blocking waits, futures, iterators, streams and `WaitSet`.
//!
//! A [`Wait`] keeps an `AwaitedJob` for each of its jobs. One that has no result yet is handed to a
//! watcher thread, which polls it and hands it back when it has one.

mod awaited;
mod engine;
mod remaining;
mod results;
mod watcher;

pub(crate) use awaited::OPERATIONS;
pub(crate) use engine::{Wait, for_state};
pub(crate) use remaining::WaitGoal;
pub(crate) use results::ResultWait;
