//! Decoding with bounds on memory and on the stack, whatever the bytes are.
//!
//! This wraps either codec's decoder. Neither counts every kind of nesting, bincode allocates any
//! length that it reads, and rmp-serde holds a long string twice, in its own buffer and in the value.

#[cfg(test)]
mod tests;

use std::{
    cell::RefCell,
    fmt,
    io::{self, Read},
};

use serde::de::{
    Deserialize, DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, Error, MapAccess,
    SeqAccess, VariantAccess, Visitor,
};

use super::kinds::{Codec, MAX_DEPTH, TOO_DEEP};

const NIL: u8 = 0xc0;
/// The markers of bytes and of strings from 64 KiB.
const LONG_BYTES: u8 = 0xc6;
const LONG_STRING: u8 = 0xdb;

/// The most that is allocated for bytes that have not been seen to be there.
const TRUSTED_BYTES: u64 = 64 << 10;

/// Decodes one value, and reads no further.
pub(super) fn message_pack<T: DeserializeOwned>(from: impl Read) -> Result<T, String> {
    let source = Input(RefCell::new((None, from)), Codec::MessagePack);
    let mut decoder = rmp_serde::Deserializer::new(&source);
    T::deserialize(Bounded(&mut decoder, &source, 0)).map_err(|why| why.to_string())
}

#[cfg(feature = "bincode")]
pub(super) fn bincode<T: DeserializeOwned>(from: impl Read) -> Result<T, String> {
    let source = Input(RefCell::new((None, from)), Codec::Bincode);
    let mut decoder =
        bincode::serde::OwnedSerdeDecoder::from_reader(&source, bincode::config::standard());
    T::deserialize(Bounded(decoder.as_deserializer(), &source, 0)).map_err(|why| why.to_string())
}

#[cfg(feature = "bincode")]
impl<R: Read> bincode::de::read::Reader for &Input<R> {
    #[inline]
    fn read(&mut self, bytes: &mut [u8]) -> Result<(), bincode::error::DecodeError> {
        let additional = bytes.len();
        self.read_exact(bytes)
            .map_err(|inner| bincode::error::DecodeError::Io { inner, additional })
    }
}

/// The input, shared with the decoder, and the marker that has been looked at but not taken.
struct Input<R>(RefCell<(Option<u8>, R)>, Codec);

impl<R: Read> Read for &Input<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (peeked, from) = &mut *self.0.borrow_mut();
        match buffer.first_mut().and_then(|first| peeked.take().map(|marker| *first = marker)) {
            Some(()) => Ok(1),
            None => from.read(buffer),
        }
    }

    /// Every number is read with this, and a buffered reader's own is the quickest.
    #[inline]
    fn read_exact(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        let (peeked, from) = &mut *self.0.borrow_mut();
        match (*peeked, buffer) {
            (Some(marker), [first, rest @ ..]) => {
                (*first, *peeked) = (marker, None);
                from.read_exact(rest)
            }
            (_, buffer) => from.read_exact(buffer),
        }
    }
}

impl<R: Read> Input<R> {
    fn marker<E: Error>(&self) -> Result<u8, E> {
        let (mut source, mut marker) = (self, [0]);
        source.read_exact(&mut marker).map_err(E::custom)?;
        self.0.borrow_mut().0 = Some(marker[0]);
        Ok(marker[0])
    }

    /// MessagePack's length of bytes or of a string from 64 KiB.
    fn long_length<E: Error>(&self) -> Result<u64, E> {
        let (mut source, mut head) = (self, [0; 5]);
        source.read_exact(&mut head).map_err(E::custom)?;
        let [_marker, length @ ..] = head;
        Ok(u32::from_be_bytes(length).into())
    }

    /// The buffer grows with what is read, so a wild length allocates next to nothing.
    fn bytes<E: Error>(&self, length: u64) -> Result<Vec<u8>, E> {
        let (mut source, mut bytes) = (self, vec![0; length.min(TRUSTED_BYTES) as usize]);
        source.read_exact(&mut bytes).map_err(E::custom)?;
        if length > TRUSTED_BYTES {
            source.take(length - TRUSTED_BYTES).read_to_end(&mut bytes).map_err(E::custom)?;
            bytes.shrink_to_fit();
        }
        match bytes.len() as u64 == length {
            true => Ok(bytes),
            false => Err(E::custom(io::ErrorKind::UnexpectedEof)),
        }
    }
}

/// Any of serde's decoding parts, with the number of containers around it. It passes the wrapping
/// on to the values within.
struct Bounded<'a, T, R>(T, &'a Input<R>, usize);

macro_rules! as_it_is {
    ($($method:ident)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
            self.0.$method(visitor)
        }
    )*};
}

macro_rules! into_containers {
    ($($method:ident($($argument:ident: $kind:ty),*))*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $($argument: $kind,)* visitor: V) -> Result<V::Value, Self::Error> {
            self.0.$method($($argument,)* Bounded(visitor, self.1, self.2))
        }
    )*};
}

/// Hands over the buffer itself: always for bincode, and for MessagePack after that marker.
macro_rules! buffers {
    ($($method:ident: $marker:expr => $visit:expr;)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
            let length = match self.1.1 {
                Codec::Bincode => u64::deserialize(self.0)?,
                Codec::MessagePack if self.1.marker()? == $marker => self.1.long_length()?,
                Codec::MessagePack => return self.0.$method(Bounded(visitor, self.1, self.2)),
            };
            $visit(visitor, self.1.bytes(length)?)
        }
    )*};
}

fn visit_text<'de, V: Visitor<'de>, E: Error>(visitor: V, bytes: Vec<u8>) -> Result<V::Value, E> {
    match String::from_utf8(bytes) {
        Ok(text) => visitor.visit_string(text),
        Err(not_text) => visitor.visit_byte_buf(not_text.into_bytes()),
    }
}

impl<'de, D: Deserializer<'de>, R: Read> Deserializer<'de> for Bounded<'_, D, R> {
    type Error = D::Error;

    as_it_is! {
        deserialize_bool deserialize_char deserialize_f32 deserialize_f64
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128
        deserialize_unit deserialize_identifier
    }

    into_containers! {
        deserialize_any()
        deserialize_ignored_any()
        deserialize_seq()
        deserialize_map()
        deserialize_tuple(len: usize)
        deserialize_unit_struct(name: &'static str)
        deserialize_tuple_struct(name: &'static str, len: usize)
        deserialize_struct(name: &'static str, fields: &'static [&'static str])
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }

    buffers! {
        deserialize_str: LONG_STRING => visit_text;
        deserialize_string: LONG_STRING => visit_text;
        deserialize_bytes: LONG_BYTES => V::visit_byte_buf;
        deserialize_byte_buf: LONG_BYTES => V::visit_byte_buf;
    }

    // rmp-serde would take the marker out of the input, and keep it for the value inside.
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        match self.1.1 {
            Codec::MessagePack if self.1.marker()? != NIL => visitor.visit_some(self),
            _ => self.0.deserialize_option(Bounded(visitor, self.1, self.2)),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        match (name, self.1.1) {
            (rmp_serde::MSGPACK_EXT_STRUCT_NAME, Codec::MessagePack) => {
                self.0.deserialize_newtype_struct(name, visitor)
            }
            _ if self.2 >= MAX_DEPTH => Err(Error::custom(TOO_DEEP)),
            _ => visitor.visit_newtype_struct(Bounded(self.0, self.1, self.2 + 1)),
        }
    }

    fn is_human_readable(&self) -> bool {
        self.0.is_human_readable()
    }
}

macro_rules! leaves {
    ($($method:ident($($value:ident: $kind:ty)?))*) => {$(
        fn $method<E: Error>(self, $($value: $kind)?) -> Result<V::Value, E> {
            self.0.$method($($value)?)
        }
    )*};
}

impl<'de, V: Visitor<'de>, R: Read> Visitor<'de> for Bounded<'_, V, R> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    // All that either decoder gives where a container could be.
    leaves! {
        visit_bool(v: bool) visit_f32(v: f32) visit_f64(v: f64)
        visit_i8(v: i8) visit_i16(v: i16) visit_i32(v: i32) visit_i64(v: i64)
        visit_u8(v: u8) visit_u16(v: u16) visit_u32(v: u32) visit_u64(v: u64)
        visit_str(v: &str) visit_bytes(v: &[u8]) visit_none() visit_unit()
    }

    fn visit_some<D: Deserializer<'de>>(self, decoder: D) -> Result<V::Value, D::Error> {
        self.0.visit_some(Bounded(decoder, self.1, self.2))
    }

    /// Only for MessagePack's extensions, which hold no markers and no containers.
    fn visit_newtype_struct<D: Deserializer<'de>>(self, decoder: D) -> Result<V::Value, D::Error> {
        self.0.visit_newtype_struct(decoder)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, elements: A) -> Result<V::Value, A::Error> {
        self.0.visit_seq(Bounded(elements, self.1, self.2 + 1))
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        self.0.visit_map(Bounded(entries, self.1, self.2 + 1))
    }

    fn visit_enum<A: EnumAccess<'de>>(self, variant: A) -> Result<V::Value, A::Error> {
        self.0.visit_enum(Bounded(variant, self.1, self.2 + 1))
    }
}

impl<'de, S: DeserializeSeed<'de>, R: Read> DeserializeSeed<'de> for Bounded<'_, S, R> {
    type Value = S::Value;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, decoder: D) -> Result<S::Value, D::Error> {
        match self.2 {
            0..=MAX_DEPTH => self.0.deserialize(Bounded(decoder, self.1, self.2)),
            _ => Err(Error::custom(TOO_DEEP)),
        }
    }
}

impl<'de, A: SeqAccess<'de>, R: Read> SeqAccess<'de> for Bounded<'_, A, R> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.0.next_element_seed(Bounded(seed, self.1, self.2))
    }

    fn size_hint(&self) -> Option<usize> {
        self.0.size_hint()
    }
}

impl<'de, A: MapAccess<'de>, R: Read> MapAccess<'de> for Bounded<'_, A, R> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.0.next_key_seed(Bounded(seed, self.1, self.2))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.0.next_value_seed(Bounded(seed, self.1, self.2))
    }

    fn size_hint(&self) -> Option<usize> {
        self.0.size_hint()
    }
}

impl<'a, 'de, A: EnumAccess<'de>, R: Read> EnumAccess<'de> for Bounded<'a, A, R> {
    type Error = A::Error;
    type Variant = Bounded<'a, A::Variant, R>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Self::Variant), A::Error> {
        self.0.variant_seed(seed).map(|(name, variant)| (name, Bounded(variant, self.1, self.2)))
    }
}

impl<'de, A: VariantAccess<'de>, R: Read> VariantAccess<'de> for Bounded<'_, A, R> {
    type Error = A::Error;

    fn unit_variant(self) -> Result<(), A::Error> {
        self.0.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.0.newtype_variant_seed(Bounded(seed, self.1, self.2))
    }

    into_containers! {
        tuple_variant(len: usize)
        struct_variant(fields: &'static [&'static str])
    }
}
