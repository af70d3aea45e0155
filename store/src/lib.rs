//! The job folder of sendoff: ids, paths, file formats and atomic commits. It knows no scheduler.
//!
//! This crate is internal and has no stable API. Depend on `sendoff` instead.

pub mod codec;
pub mod error;
mod failure;
pub mod files;
pub mod id;
pub mod process;
mod selection;

pub use codec::Codec;
pub use error::{Error, ErrorKind, Result};
pub use failure::{Cause, Failure};
pub use id::JobId;
pub use selection::Selection;
