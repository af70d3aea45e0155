//! The part of sendoff that runs inside a job.
//!
//! This crate is internal and has no stable API. Depend on `sendoff` instead.

#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

pub mod address;
pub mod child;
pub mod context;
pub mod debug;
pub mod inline;
mod memory;
mod pipes;
mod process;
pub mod role;
mod share;
mod signals;
mod snapshot;
mod supervisor;
pub mod syntax;
pub mod task;
pub mod wire;

pub use address::{Body, Delivery};
pub use child::Reporter;
pub use context::{Context, Shared, TestContext};
pub use process::{Runs, TaskProcess};
pub use role::Role;
pub use task::{Closure, MapTask, Task};
pub use wire::FromTask;
