//! What a handle reads: states, `Info`, results, inputs and logs.

mod logs;
mod results;
mod states;
