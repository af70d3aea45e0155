//! How a user's values become bytes.

mod decode;
mod encode;
mod kinds;

use std::io::{Read, Write};

use encode::{Counted, Nested};
pub use kinds::{Codec, MAX_VALUE_BYTES};
pub(crate) use kinds::{MAX_DEPTH, TOO_DEEP, TOO_LARGE};
use serde::{Serialize, de::DeserializeOwned};

#[cfg(not(feature = "bincode"))]
const NO_BINCODE: &str = "this program was built without sendoff's feature `bincode`";

pub fn encode<T: Serialize + ?Sized>(
    codec: Codec,
    value: &T,
    to: impl Write,
) -> Result<(), String> {
    let (value, mut to) = (Nested(value, 0), Counted::new(to));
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
        Codec::MessagePack => decode::message_pack(&mut from)?,
        #[cfg(feature = "bincode")]
        Codec::Bincode => decode::bincode(&mut from)?,
        #[cfg(not(feature = "bincode"))]
        Codec::Bincode => return Err(NO_BINCODE.into()),
    };
    match from.read(&mut [0]).map_err(|why| why.to_string())? {
        0 => Ok(value),
        _ => Err("bytes are left over".into()),
    }
}
