//! Pools: their calls, their workers and their port.

mod calls;
mod port;
mod workers;
