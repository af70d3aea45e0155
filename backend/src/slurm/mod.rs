//! Slurm, driven through its commands.

mod client;
mod control;
mod epitaph;
pub(crate) mod hosts;
mod inside;
pub mod kafka;
mod listing;
mod outside;
mod parse;
mod query;
mod render;
mod site;

pub use inside::allocation;
pub use outside::Slurm;

/// Slurm's word for a user's hold, which sendoff gives on every back end.
pub const HELD_BY_USER: &str = "JobHeldUser";
