//! Flux, driven through its `flux` command.
//!
//! Flux has no arrays, so each slot is a job of its own, and no requeue, so an interrupted job is
//! followed by a new one.

mod client;
mod control;
mod eventlog;
mod examine;
mod id;
mod inside;
mod listing;
mod outside;
mod query;
mod render;
mod request;
mod submit;

pub use inside::allocation;
pub use outside::Flux;
