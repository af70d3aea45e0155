//! A pool's side inside a job, and the channel between it and the hub.
//!
//! The hub sends a *batch*: calls with the same needs, to run one after another in one process. The
//! worker gives each batch to an idle *caller*, a warm child process, and relays what that says.

mod caller;
mod calling;
pub mod channel;
mod frames;
pub mod secret;
pub mod wire;
pub mod worker;

pub(crate) use calling::main as serve_calls;
pub use frames::MAX_VALUE_BYTES;

pub(crate) const ROLE: &str = "caller";
