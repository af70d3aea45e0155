//! The folder of a packed map, whose workers claim ranges of items as they go.

mod claim;
mod pass;
mod range;

pub use claim::{Claim, ClaimWriter, Setback, Tally};
pub use pass::{Pass, PassDir};
pub use range::{ItemView, RangeView, Verdict};
