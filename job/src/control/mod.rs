//! What a user asks for: a new job, a control of one that exists, or a restart.

mod cache;
mod controls;
mod fit;
mod new_job;
mod recover;
mod restart;

pub use new_job::NewJob;
