//! What a handle reads: states, `Info`, results, inputs and logs.

mod logs;
mod reasons;
mod results;
mod states;
