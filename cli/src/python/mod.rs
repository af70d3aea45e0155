//! The command's side of the Python package.
//!
//! A Python function runs as a closure of this program, which starts an interpreter and lends it its
//! `Context`. So it has all that a closure has, and the package needs no job model. A queued job may meet a
//! newer package, so the frames between a job and its interpreter can only gain tags and fields.

mod frames;
mod interpreter;
mod requests;
mod server;
mod submission;
mod value;

pub use server::ServeArgs;
