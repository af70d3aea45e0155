//! PBS, driven through its commands.
//!
//! A user cannot requeue a job there, so one that stops by itself is followed by a new one.

mod cancel;
mod client;
mod examine;
mod inside;
mod listing;
mod outside;
mod request;

pub(crate) use inside::allocation;
pub(crate) use outside::Pbs;
