//! Where a job's items are kept. Each has a scheduler job and a folder of its own, or they are
//! packed into workers. [`Items`] hides which, so the rest of the crate need not ask.

mod packed;
mod storage;
mod units;

pub use storage::Encoded;
pub(crate) use storage::{Items, JobFiles, Restart, Spans, UnitStates, each, only};

pub(crate) fn of(files: JobFiles, is_packed: bool) -> Box<dyn Items> {
    match is_packed {
        true => Box::new(packed::PackedItems::new(files)),
        false => Box::new(units::UnitItems(files)),
    }
}
