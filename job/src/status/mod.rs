//! What a handle reads: states, `Info`, results, inputs, logs and metrics.

mod facts;
mod logs;
mod metrics;
mod reasons;
mod results;
mod states;
