//! A pool without its types: the hub that hands out calls, and the workers that run them.
//!
//! This crate is internal and has no stable API. Depend on `sendoff` instead.

mod client;
mod hub;
mod messages;
mod needs;
mod profile;
mod status;
use sendoff_runner::pool::{channel, secret, wire, worker};

pub use client::{CallPromise, HubClient};
pub use hub::Hub;
pub use messages::{HubConfig, HubEvent, HubRequest};
pub use needs::Needs;
pub use profile::{ProfileSpec, ResolvedProfile, smallest_covering};
pub use sendoff_runner::pool::MAX_VALUE_BYTES;
pub use status::{PoolEvent, PoolEventKind, PoolStatus, ProfileStatus, WorkerStatus};
pub use wire::Blob;
