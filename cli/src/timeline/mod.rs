//! The picture of `sendoff plot`: `lanes` turns events into spans and marks, and `svg` draws them.

pub mod lanes;
pub mod svg;
