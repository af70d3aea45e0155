//! The one form of a value that is hashed.
//!
//! Each part has a tag, and a length or an end mark, so that no two values share a form. The entries
//! of a map, a struct or a set are hashed one by one, and sorted.

use std::fmt::Display;

use serde::{
    Serialize,
    de::value::Error,
    ser::{self, Error as _},
};

use crate::codec::{MAX_DEPTH, TOO_DEEP};

/// Hashing is much quicker in blocks of this size than in a value's small parts.
const BLOCK_BYTES: usize = 64 << 10;
const END: u8 = b']';

type Done = Result<(), Error>;
type Name = &'static str;

pub(super) fn hash<T: Serialize + ?Sized>(value: &T) -> Result<blake3::Hash, Error> {
    let mut form = Form::default();
    value.serialize(&mut form).map(|()| form.finish())
}

#[derive(Default)]
struct Form {
    unhashed: Vec<u8>,
    /// It is large, and most values are too short to need it.
    hasher: Option<Box<blake3::Hasher>>,
    depth: usize,
}

impl Form {
    fn put(&mut self, tag: u8, bytes: &[u8]) -> Done {
        self.unhashed.push(tag);
        if self.unhashed.len() + bytes.len() < BLOCK_BYTES {
            self.unhashed.extend(bytes);
        } else {
            self.hasher.get_or_insert_default().update(&self.unhashed).update(bytes);
            self.unhashed.clear();
        }
        Ok(())
    }

    fn put_counted(&mut self, tag: u8, bytes: &[u8]) -> Done {
        self.put(tag, &(bytes.len() as u64).to_le_bytes())?;
        self.put(tag, bytes)
    }

    fn finish(self) -> blake3::Hash {
        match self.hasher {
            Some(mut hasher) => hasher.update(&self.unhashed).finalize(),
            None => blake3::hash(&self.unhashed),
        }
    }

    fn nested<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
        if self.depth >= MAX_DEPTH {
            return Err(Error::custom(TOO_DEEP));
        }
        self.depth += 1;
        value.serialize(&mut *self).map(|()| self.depth -= 1)
    }

    fn unordered(&mut self, tag: u8) -> Result<Unordered<'_>, Error> {
        let entry = Form { depth: self.depth, ..Form::default() };
        self.put(tag, &[]).map(|()| Unordered { whole: self, entry, hashes: Vec::new() })
    }
}

macro_rules! widened {
    ($($method:ident($kind:ty) $wide:ident)*) => {$(
        fn $method(self, value: $kind) -> Done {
            self.$wide(value.into())
        }
    )*};
}

impl<'a> ser::Serializer for &'a mut Form {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Unordered<'a>;
    type SerializeStruct = Unordered<'a>;
    type SerializeStructVariant = Unordered<'a>;

    widened! {
        serialize_i8(i8) serialize_i128 serialize_i16(i16) serialize_i128
        serialize_i32(i32) serialize_i128 serialize_i64(i64) serialize_i128
        serialize_u8(u8) serialize_u128 serialize_u16(u16) serialize_u128
        serialize_u32(u32) serialize_u128 serialize_u64(u64) serialize_u128
        serialize_f32(f32) serialize_f64
    }

    fn serialize_u128(self, value: u128) -> Done {
        let length = 16 - value.leading_zeros() as u8 / 8;
        self.put(length, &value.to_le_bytes()[..length.into()])
    }

    fn serialize_i128(self, value: i128) -> Done {
        if value < 0 {
            self.put(b'-', &[])?;
        }
        self.serialize_u128(value.unsigned_abs())
    }

    fn serialize_f64(self, value: f64) -> Done {
        if value.is_nan() { self.put(b'N', &[]) } else { self.put(b'f', &value.to_le_bytes()) }
    }

    fn serialize_bool(self, value: bool) -> Done {
        self.put(b'b', &[value.into()])
    }

    fn serialize_char(self, value: char) -> Done {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    fn serialize_str(self, value: &str) -> Done {
        self.put_counted(b's', value.as_bytes())
    }

    fn serialize_bytes(self, value: &[u8]) -> Done {
        self.put_counted(b'y', value)
    }

    fn serialize_none(self) -> Done {
        self.put(b'n', &[])
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Done {
        self.put(b'o', &[])?;
        value.serialize(self)
    }

    fn serialize_unit(self) -> Done {
        self.put(b'u', &[])
    }

    fn serialize_unit_struct(self, _: Name) -> Done {
        self.serialize_unit()
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> Done {
        self.nested(value)
    }

    fn serialize_unit_variant(self, _: Name, _: u32, variant: Name) -> Done {
        self.serialize_str(variant)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: Name,
        _: u32,
        variant: Name,
        value: &T,
    ) -> Done {
        self.put_counted(b'v', variant.as_bytes())?;
        self.nested(value)
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Self, Error> {
        self.put(b'[', &[]).map(|()| self)
    }

    fn serialize_tuple(self, _: usize) -> Result<Self, Error> {
        self.serialize_seq(None)
    }

    fn serialize_tuple_struct(self, _: Name, _: usize) -> Result<Self, Error> {
        self.serialize_seq(None)
    }

    fn serialize_tuple_variant(self, _: Name, _: u32, name: Name, _: usize) -> Result<Self, Error> {
        self.put_counted(b'v', name.as_bytes())?;
        self.serialize_seq(None)
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Unordered<'a>, Error> {
        self.unordered(b'{')
    }

    fn serialize_struct(self, _: Name, _: usize) -> Result<Unordered<'a>, Error> {
        self.unordered(b'{')
    }

    fn serialize_struct_variant(
        self,
        _: Name,
        _: u32,
        variant: Name,
        _: usize,
    ) -> Result<Unordered<'a>, Error> {
        self.put_counted(b'v', variant.as_bytes())?;
        self.unordered(b'{')
    }

    /// serde has no word for a set, so only the name of its type tells that its order means nothing.
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Done {
        let path = std::any::type_name::<I>().split('<').next().unwrap_or_default();
        if path.starts_with('&') && (path.ends_with("::HashSet") || path.ends_with("::BTreeSet")) {
            let mut set = self.unordered(b'(')?;
            items.into_iter().try_for_each(|item| set.end_entry(&item))?;
            return set.finish();
        }
        self.put(b'[', &[])?;
        items.into_iter().try_for_each(|item| self.nested(&item))?;
        self.put(END, &[])
    }

    fn collect_str<T: Display + ?Sized>(self, value: &T) -> Done {
        self.serialize_str(&value.to_string())
    }
}

macro_rules! ordered {
    ($($part:ident $method:ident)*) => {$(
        impl ser::$part for &mut Form {
            type Ok = ();
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
                self.nested(value)
            }

            fn end(self) -> Done {
                self.put(END, &[])
            }
        }
    )*};
}

ordered! {
    SerializeSeq serialize_element SerializeTuple serialize_element
    SerializeTupleStruct serialize_field SerializeTupleVariant serialize_field
}

struct Unordered<'a> {
    whole: &'a mut Form,
    entry: Form,
    hashes: Vec<[u8; 32]>,
}

impl Unordered<'_> {
    fn end_entry<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
        self.entry.nested(value)?;
        let next = Form { depth: self.entry.depth, ..Form::default() };
        self.hashes.push(std::mem::replace(&mut self.entry, next).finish().into());
        Ok(())
    }

    fn finish(mut self) -> Done {
        self.hashes.sort_unstable();
        self.whole.put_counted(END, self.hashes.as_flattened())
    }
}

impl ser::SerializeMap for Unordered<'_> {
    type Ok = ();
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Done {
        self.entry.nested(key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
        self.end_entry(value)
    }

    fn end(self) -> Done {
        self.finish()
    }
}

macro_rules! with_fields {
    ($($part:ident)*) => {$(
        impl ser::$part for Unordered<'_> {
            type Ok = ();
            type Error = Error;

            fn serialize_field<T: Serialize + ?Sized>(&mut self, key: Name, value: &T) -> Done {
                self.entry.nested(key).and_then(|()| self.end_entry(value))
            }

            fn end(self) -> Done {
                self.finish()
            }
        }
    )*};
}

with_fields!(SerializeStruct SerializeStructVariant);
