//! What every back end must do alike.

mod bad_input;
mod basics;
mod commands;
mod executors;
mod failures;
mod handles;
mod interruptions;
mod surroundings;
