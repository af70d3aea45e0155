//! Slurm, driven through its commands.

pub mod batch_script;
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
mod render;
mod shared_calls;
mod site;
pub mod spellings;
mod srun_args;
mod srun_shim;
mod step_log;
mod variables;
pub(crate) mod words;

pub use inside::allocation;
pub(crate) use options::require_features;
pub use options::{is_reserved, validate, validate_values};
pub use outside::Slurm;
pub use srun_shim::srun_shim;
pub use step_log::tells_of_a_stopped_step;
pub(crate) use variables::{JOB_ID_VARIABLES, OWN_VARIABLES, is_set_by_job};
pub use words::{HELD_BY_USER, explain_reason, is_lasting};
