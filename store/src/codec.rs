//! How a user's values become bytes.

mod bounded;
mod lean;

use std::io::{Read, Write};

use bounded::{Shallow, Short};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// The most bytes that one encoded value may have: MessagePack's lengths wrap silently at 2^32.
pub const MAX_VALUE_BYTES: u64 = u32::MAX as u64 - 1024;

pub(crate) const TOO_LARGE: &str =
    "one value is limited to just under 4 GiB; pass a file's path instead";

/// The most containers around any part of a value, so that none can overflow its reader's stack.
const MAX_DEPTH: usize = 256;

const TOO_DEEP: &str =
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

#[cfg(not(feature = "bincode"))]
const NO_BINCODE: &str = "this program was built without sendoff's feature `bincode`";

pub fn encode<T: Serialize + ?Sized>(
    codec: Codec,
    value: &T,
    to: impl Write,
) -> Result<(), String> {
    let (value, mut to) = (Shallow(value, 0), Short::new(to));
    let encoded = match codec {
        Codec::MessagePack => {
            rmp_serde::encode::write_named(&mut to, &value).map_err(|why| why.to_string())
        }
        #[cfg(feature = "bincode")]
        Codec::Bincode => {
            bincode::serde::encode_into_std_write(value, &mut to, bincode::config::standard())
                .map(drop)
                .map_err(|why| why.to_string())
        }
        #[cfg(not(feature = "bincode"))]
        Codec::Bincode => Err(NO_BINCODE.into()),
    };
    if to.has_refused() { Err(TOO_LARGE.into()) } else { encoded }
}

/// Decodes one value, which must be all there is.
pub fn decode<T: DeserializeOwned>(codec: Codec, mut from: impl Read) -> Result<T, String> {
    let value = match codec {
        Codec::MessagePack => lean::message_pack(&mut from).map_err(|why| why.to_string())?,
        #[cfg(feature = "bincode")]
        Codec::Bincode => lean::bincode(&mut from).map_err(|why| why.to_string())?,
        #[cfg(not(feature = "bincode"))]
        Codec::Bincode => return Err(NO_BINCODE.into()),
    };
    match from.read(&mut [0]).map_err(|why| why.to_string())? {
        0 => Ok(value),
        _ => Err("bytes are left over".into()),
    }
}
