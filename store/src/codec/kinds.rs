//! The codecs, and the limits that hold for all of them.

use serde::{Deserialize, Serialize};

/// The most bytes that one encoded value may have: MessagePack's lengths wrap silently at 2^32.
pub const MAX_VALUE_BYTES: u64 = u32::MAX as u64 - 1024;

pub(crate) const TOO_LARGE: &str =
    "one value is limited to just under 4 GiB; pass a file's path instead";

/// The most containers around any part of a value, so that none can overflow its reader's stack.
pub(crate) const MAX_DEPTH: usize = 256;

pub(crate) const TOO_DEEP: &str =
    "one value is limited to 256 levels of nesting; keep its parts in a Vec instead";

/// The encoding of captures, inputs, checkpoints and results.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Codec {
    /// MessagePack with field names. It supports every serde attribute, and can be shown as JSON.
    #[default]
    MessagePack,
    /// bincode, which is quicker for plain bytes but cannot carry `flatten`, untagged or
    /// internally tagged enums, `skip_serializing_if` or `serde_json::Value`.
    /// It needs the cargo feature `bincode`, which is on by default.
    Bincode,
}
