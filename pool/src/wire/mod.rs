//! The connection between a hub and a worker.

mod channel;
mod messages;
mod secret;

pub use {channel::*, messages::*, secret::Secret};
