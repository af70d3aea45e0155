//! The options of a job. `table.rs` has a row for each, from which everything else comes.
//!
//! This crate is internal and has no stable API. Depend on `sendoff` instead.

mod builder;
mod checks;
mod components;
mod growth;
mod license;
mod numbers;
mod row;
mod settings;
mod support;
mod table;
mod units;
mod validate;

pub use builder::options_of;
pub use checks::{plain_text, refuse};
pub use license::License;
pub use numbers::Numbers;
pub use row::{FlagValue, OptionFlag, OptionRow, OptionScope, Support};
pub use settings::{GPU_COUNTS, MEMORY_AMOUNTS, NO_REQUEUE, names_gpus};
pub use table::{BackendColumn, OPTIONS, Options, Settings};
pub use units::{Memory, Signal, Span, whole_mib};
