//! The folder of a packed map, whose workers claim ranges of items as they go.

mod claim;
mod range;
mod reader;
mod run;

pub use claim::{Attachment, Claim, ClaimWriter, FailedAttempt, FinalState, Tally};
pub use range::{ItemView, RangeView};
pub use reader::{PackedItem, PackedReader};
pub use run::{PackedRun, PackedRunDir};
