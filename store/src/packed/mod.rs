//! The folder of a packed map, whose workers claim ranges of items as they go.

mod claim;
mod pass;
mod range;
mod reader;

pub use claim::{Claim, ClaimWriter, FailedAttempt, Tally};
pub use pass::{PackedRun, PackedRunDir};
pub use range::{FinalState, ItemView, RangeView};
pub use reader::{NO_RECORD, PackedItem, PackedReader};
