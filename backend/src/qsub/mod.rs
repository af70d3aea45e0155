//! What PBS and Grid Engine have in common.
//!
//! Both start a job's script once, show its variables to other users, and may forget it as soon as it has
//! ended. So the script loads the environment, starts the ranks, and leaves its exit code in the folder.

mod client;
mod dialect;
mod directives;
mod end;
mod findings;
mod outside;
mod place;
mod request;
mod scheduler;
mod script;

pub(crate) use client::{Client, is_set_by_job};
pub use dialect::Dialect;
pub use directives::QsubScript;
pub(crate) use end::EndRecord;
pub(crate) use findings::queue_findings;
pub(crate) use outside::Qsub;
pub(crate) use place::{Mark, Place};
pub(crate) use request::{Shape, Words, duration, has_chunks, mail_points, resources, start_time};
pub(crate) use scheduler::{Listing, Row, Scheduler, ShellParts};
