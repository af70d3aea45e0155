//! Grid Engine, driven through its commands.
//!
//! It sends no SIGTERM. With `-notify` it warns every process, by SIGUSR2 of a kill and by SIGUSR1 of a
//! suspension. The job's script takes those, and the other processes ignore them.

mod client;
mod examine;
mod inside;
mod listing;
mod outside;
mod request;

pub(crate) use inside::allocation;
pub(crate) use outside::GridEngine;
