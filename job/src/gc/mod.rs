//! Removing what no job needs any more. `sendoff_store::trash` says how races are decided.

mod collect;
mod survey;

pub use collect::{Garbage, collect, remove};
