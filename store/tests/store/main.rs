//! The store's files and parsers, given damaged and arbitrary bytes.

mod damage;
mod fuzz;
mod samples;
mod values;
