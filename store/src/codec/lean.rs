//! Decoding MessagePack without holding a long string twice.
//!
//! rmp-serde reads a string or bytes into a buffer of its own, from which the value is then copied.
//! This wraps it, and hands over the buffer itself where the type asks for one to keep.

use std::{
    cell::RefCell,
    fmt,
    io::{self, Read},
};

use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, Error, MapAccess, SeqAccess,
    VariantAccess, Visitor,
};

/// The deepest nesting that is decoded, so that a value cannot overflow the reader's stack.
const MAX_DEPTH: usize = 256;

const NIL: u8 = 0xc0;
/// The markers of bytes and of strings from 64 KiB.
const LONG_BYTES: u8 = 0xc6;
const LONG_STRING: u8 = 0xdb;

/// Decodes one value, and reads no further.
pub(super) fn decode<T: DeserializeOwned>(from: impl Read) -> Result<T, rmp_serde::decode::Error> {
    let source = Source(RefCell::new((None, from)));
    let mut decoder = rmp_serde::Deserializer::new(&source);
    decoder.set_max_depth(MAX_DEPTH);
    T::deserialize(Lean(&mut decoder, &source))
}

/// The input, shared with rmp-serde, and the marker that has been looked at but not taken.
struct Source<R>(RefCell<(Option<u8>, R)>);

impl<R: Read> Read for &Source<R> {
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

impl<R: Read> Source<R> {
    fn marker<E: Error>(&self) -> Result<u8, E> {
        let (mut source, mut marker) = (self, [0]);
        source.read_exact(&mut marker).map_err(E::custom)?;
        self.0.borrow_mut().0 = Some(marker[0]);
        Ok(marker[0])
    }

    fn is_at_container<E: Error>(&self) -> Result<bool, E> {
        Ok(matches!(self.marker()?, 0x80..=0x9f | 0xdc..=0xdf))
    }

    /// The buffer grows with what is read, so a wild length allocates nothing.
    fn long_value(&self) -> io::Result<Vec<u8>> {
        let (mut source, mut head, mut bytes) = (self, [0; 5], Vec::new());
        source.read_exact(&mut head)?;
        let [_marker, length @ ..] = head;
        let length = u64::from(u32::from_be_bytes(length));
        if source.take(length).read_to_end(&mut bytes)? as u64 != length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        bytes.shrink_to_fit();
        Ok(bytes)
    }
}

/// Any of serde's decoding parts, passing the wrapping on to the values within.
struct Lean<'a, T, R>(T, &'a Source<R>);

macro_rules! as_it_is {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
            self.0.$method(visitor)
        }
    )*};
}

macro_rules! into_containers {
    ($($method:ident($($argument:ident: $kind:ty),*))*) => {$(
        fn $method<V: Visitor<'de>>(self, $($argument: $kind,)* visitor: V) -> Result<V::Value, D::Error> {
            match self.1.is_at_container()? {
                true => self.0.$method($($argument,)* Lean(visitor, self.1)),
                false => self.0.$method($($argument,)* visitor),
            }
        }
    )*};
}

impl<'de, D: Deserializer<'de>, R: Read> Deserializer<'de> for Lean<'_, D, R> {
    type Error = D::Error;

    as_it_is! {
        deserialize_any deserialize_bool deserialize_char deserialize_f32 deserialize_f64
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128
        deserialize_str deserialize_bytes deserialize_unit deserialize_identifier
        deserialize_ignored_any
    }

    into_containers! {
        deserialize_seq()
        deserialize_map()
        deserialize_tuple(len: usize)
        deserialize_tuple_struct(name: &'static str, len: usize)
        deserialize_struct(name: &'static str, fields: &'static [&'static str])
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        if self.1.marker()? != LONG_STRING {
            return self.0.deserialize_string(visitor);
        }
        match String::from_utf8(self.1.long_value().map_err(Error::custom)?) {
            Ok(text) => visitor.visit_string(text),
            Err(not_text) => visitor.visit_byte_buf(not_text.into_bytes()),
        }
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        match self.1.marker()? {
            LONG_BYTES => visitor.visit_byte_buf(self.1.long_value().map_err(Error::custom)?),
            _ => self.0.deserialize_byte_buf(visitor),
        }
    }

    // rmp-serde would take the marker out of the input, and keep it for the value inside.
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        match self.1.marker()? {
            NIL => self.0.deserialize_option(visitor),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        match name {
            rmp_serde::MSGPACK_EXT_STRUCT_NAME => self.0.deserialize_newtype_struct(name, visitor),
            _ => visitor.visit_newtype_struct(self),
        }
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        self.0.deserialize_unit_struct(name, visitor)
    }

    fn is_human_readable(&self) -> bool {
        self.0.is_human_readable()
    }
}

/// Only for containers, which is all that it is given.
impl<'de, V: Visitor<'de>, R: Read> Visitor<'de> for Lean<'_, V, R> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, elements: A) -> Result<V::Value, A::Error> {
        self.0.visit_seq(Lean(elements, self.1))
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        self.0.visit_map(Lean(entries, self.1))
    }

    fn visit_enum<A: EnumAccess<'de>>(self, variant: A) -> Result<V::Value, A::Error> {
        self.0.visit_enum(Lean(variant, self.1))
    }
}

impl<'de, S: DeserializeSeed<'de>, R: Read> DeserializeSeed<'de> for Lean<'_, S, R> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, decoder: D) -> Result<S::Value, D::Error> {
        self.0.deserialize(Lean(decoder, self.1))
    }
}

impl<'de, A: SeqAccess<'de>, R: Read> SeqAccess<'de> for Lean<'_, A, R> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.0.next_element_seed(Lean(seed, self.1))
    }

    fn size_hint(&self) -> Option<usize> {
        self.0.size_hint()
    }
}

impl<'de, A: MapAccess<'de>, R: Read> MapAccess<'de> for Lean<'_, A, R> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.0.next_key_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.0.next_value_seed(Lean(seed, self.1))
    }

    fn size_hint(&self) -> Option<usize> {
        self.0.size_hint()
    }
}

impl<'a, 'de, A: EnumAccess<'de>, R: Read> EnumAccess<'de> for Lean<'a, A, R> {
    type Error = A::Error;
    type Variant = Lean<'a, A::Variant, R>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Self::Variant), A::Error> {
        self.0.variant_seed(seed).map(|(name, variant)| (name, Lean(variant, self.1)))
    }
}

impl<'de, A: VariantAccess<'de>, R: Read> VariantAccess<'de> for Lean<'_, A, R> {
    type Error = A::Error;

    fn unit_variant(self) -> Result<(), A::Error> {
        self.0.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.0.newtype_variant_seed(Lean(seed, self.1))
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, A::Error> {
        match self.1.is_at_container()? {
            true => self.0.tuple_variant(len, Lean(visitor, self.1)),
            false => self.0.tuple_variant(len, visitor),
        }
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, A::Error> {
        match self.1.is_at_container()? {
            true => self.0.struct_variant(fields, Lean(visitor, self.1)),
            false => self.0.struct_variant(fields, visitor),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde::{Deserialize, Serialize};
    use serde_bytes::ByteBuf;

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Tree<T> {
        Bare,
        Leaf(T),
        Pair(u128, T),
        Named { text: Option<Wrapped<T>>, bytes: ByteBuf },
        List(Vec<Tree<T>>),
        Map(BTreeMap<String, Tree<T>>),
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Wrapped<T>(T);

    fn tree(random: &mut fastrand::Rng, depth: u32, lengths: &[usize]) -> Tree<String> {
        let length = lengths[random.usize(..lengths.len())];
        let text = "x".repeat(length);
        let mut branches = || (0..3).map(|_| tree(random, depth - 1, lengths)).collect();
        match depth {
            2 => Tree::List(branches()),
            1 => Tree::Map(
                ["a", "b", "c"].map(String::from).into_iter().zip::<Vec<_>>(branches()).collect(),
            ),
            _ => match random.u8(..4) {
                0 => Tree::Bare,
                1 => Tree::Leaf(text),
                2 => Tree::Pair(random.u128(..), text),
                _ => Tree::Named {
                    text: random.bool().then_some(Wrapped(text)),
                    bytes: vec![LONG_STRING; length].into(),
                },
            },
        }
    }

    #[test]
    fn it_agrees_with_rmp_serde_on_sound_and_damaged_values() {
        let mut random = fastrand::Rng::with_seed(3);
        for round in 0..400 {
            let lengths: &[usize] =
                if round % 10 == 0 { &[0, 65_535, 65_536] } else { &[0, 1, 40] };
            let value = tree(&mut random, 2, lengths);
            let mut bytes = rmp_serde::to_vec_named(&value).unwrap();
            assert_eq!(decode::<Tree<String>>(&bytes[..]).unwrap(), value);
            assert!(decode::<Tree<String>>(&bytes[..random.usize(..bytes.len())]).is_err());
            let at = random.usize(..bytes.len());
            bytes[at] = random.u8(..);
            let theirs = rmp_serde::from_read::<_, Tree<String>>(&bytes[..]);
            assert_eq!(decode(&bytes[..]).ok(), theirs.ok(), "round {round}");
        }
    }

    /// A string that decodes only if it is handed its buffer.
    struct Kept;

    impl<'de> Visitor<'de> for Kept {
        type Value = Self;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a buffer to keep")
        }

        fn visit_str<E: Error>(self, _: &str) -> Result<Self, E> {
            Err(E::custom("it would have been copied"))
        }

        fn visit_string<E>(self, _: String) -> Result<Self, E> {
            Ok(Self)
        }
    }

    impl<'de> Deserialize<'de> for Kept {
        fn deserialize<D: Deserializer<'de>>(decoder: D) -> Result<Self, D::Error> {
            decoder.deserialize_string(Self)
        }
    }

    #[test]
    fn a_long_string_is_handed_over_at_any_depth() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..5 {
            let bytes = rmp_serde::to_vec_named(&(tree(&mut random, 2, &[65_536]),)).unwrap();
            assert!(decode::<(Tree<Kept>,)>(&bytes[..]).is_ok());
            assert!(rmp_serde::from_read::<_, (Tree<Kept>,)>(&bytes[..]).is_err());
        }
    }
}
