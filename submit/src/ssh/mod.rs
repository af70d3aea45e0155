//! Executors whose folder and scheduler are behind a login node.
//!
//! This build is uploaded and run there as an *agent*, which does through the ordinary core what it
//! is asked over ssh's standard streams. Both ends are the same build, so the protocol has no versions.

mod agent;
mod bootstrap;
mod connection;
mod job;
mod once;
mod poller;
#[cfg(feature = "pool")]
mod relay;
mod site;
mod wire;

pub(crate) use agent::{ROLE, serve};
pub(crate) use job::RemoteJob;
#[cfg(feature = "pool")]
pub(crate) use relay::Relay;
pub(crate) use site::{Errand, Site};
pub(crate) use wire::{SentError, encode};
