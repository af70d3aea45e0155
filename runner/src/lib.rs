//! The part of sendoff that runs inside a job.
//!
//! This crate is internal and has no stable API. Depend on `sendoff` instead.

pub mod address;
pub mod child;
pub mod context;
pub mod inline;
mod memory;
pub mod process;
pub mod role;
mod signals;
mod supervisor;
pub mod task;
pub mod wire;

pub use context::Context;
