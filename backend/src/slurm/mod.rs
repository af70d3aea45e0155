//! Slurm, driven through its commands.

mod client;
mod control;
pub(crate) mod hosts;
mod inside;
#[cfg(feature = "kafka")]
mod kafka;
mod listing;
mod options;
mod outside;
mod parse;
mod query;
mod reasons;
mod render;
mod site;
mod step_log;

pub use inside::allocation;
pub(crate) use options::require_features;
pub use options::{validate, validate_values};
pub use outside::Slurm;
pub use reasons::explain_reason;

/// Slurm's word for a user's hold, which sendoff gives on every back end.
pub const HELD_BY_USER: &str = "JobHeldUser";
