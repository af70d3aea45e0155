//! The connection between a hub and a worker.

pub mod channel;
mod messages;
pub mod secret;

pub use messages::*;
