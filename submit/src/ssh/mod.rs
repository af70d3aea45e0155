//! Reaching a folder and a scheduler that are behind a login node.
//!
//! This build is uploaded and run there as an *agent*, which runs the operations that it is sent
//! over ssh's standard streams. Both ends are the same build, so the protocol has no versions.

pub(crate) mod bootstrap;
pub(crate) mod connection;
pub(crate) mod forward;
pub(crate) mod open_jobs;
#[cfg(feature = "pool")]
pub(crate) mod relay;
pub(crate) mod upload;
pub(crate) mod wire;
