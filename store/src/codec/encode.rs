//! Refusing to encode what could not be decoded, before it takes the place of something that can.

use std::io::{self, Write};

use serde::ser::{self, Error, Serialize, Serializer};

use super::kinds::{MAX_DEPTH, MAX_VALUE_BYTES, TOO_DEEP};

/// A writer that takes no more than one value may have.
pub(super) struct Counted<W> {
    to: W,
    bytes: u64,
}

impl<W> Counted<W> {
    pub fn new(to: W) -> Self {
        Self { to, bytes: 0 }
    }

    pub fn has_refused(&self) -> bool {
        self.bytes > MAX_VALUE_BYTES
    }
}

impl<W: Write> Write for Counted<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.bytes += bytes.len() as u64;
        match self.has_refused() {
            true => Err(io::ErrorKind::FileTooLarge.into()),
            false => self.to.write_all(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.to.flush()
    }
}

/// A value or any of serde's encoding parts, with the number of containers around it.
pub(super) struct Nested<T>(pub T, pub usize);

impl<T: Serialize + ?Sized> Serialize for Nested<&T> {
    #[inline]
    fn serialize<S: Serializer>(&self, encoder: S) -> Result<S::Ok, S::Error> {
        match self.1 {
            0..=MAX_DEPTH => self.0.serialize(Nested(encoder, self.1)),
            _ => Err(Error::custom(TOO_DEEP)),
        }
    }
}

type Str = &'static str;

macro_rules! leaves {
    ($($method:ident($($argument:ident: $kind:ty),*))*) => {$(
        #[inline]
        fn $method(self, $($argument: $kind),*) -> Result<S::Ok, S::Error> {
            self.0.$method($($argument),*)
        }
    )*};
}

macro_rules! wrappers {
    ($($method:ident($($argument:ident: $kind:ty),*) + $levels:literal)*) => {$(
        #[inline]
        fn $method<T: Serialize + ?Sized>(self, $($argument: $kind,)* value: &T) -> Result<S::Ok, S::Error> {
            self.0.$method($($argument,)* &Nested(value, self.1 + $levels))
        }
    )*};
}

macro_rules! containers {
    ($($method:ident($($argument:ident: $kind:ty),*) -> $part:ident + $levels:literal)*) => {$(
        type $part = Nested<S::$part>;

        #[inline]
        fn $method(self, $($argument: $kind),*) -> Result<Self::$part, S::Error> {
            Ok(Nested(self.0.$method($($argument),*)?, self.1 + $levels))
        }
    )*};
}

impl<S: Serializer> Serializer for Nested<S> {
    type Ok = S::Ok;
    type Error = S::Error;

    leaves! {
        serialize_bool(v: bool) serialize_char(v: char) serialize_f32(v: f32) serialize_f64(v: f64)
        serialize_i8(v: i8) serialize_i16(v: i16) serialize_i32(v: i32) serialize_i64(v: i64)
        serialize_u8(v: u8) serialize_u16(v: u16) serialize_u32(v: u32) serialize_u64(v: u64)
        serialize_i128(v: i128) serialize_u128(v: u128) serialize_str(v: &str) serialize_bytes(v: &[u8])
        serialize_none() serialize_unit() serialize_unit_struct(name: Str)
        serialize_unit_variant(name: Str, index: u32, variant: Str)
    }

    wrappers! {
        serialize_some() + 0
        serialize_newtype_struct(name: Str) + 1
        serialize_newtype_variant(name: Str, index: u32, variant: Str) + 1
    }

    // A variant with several fields decodes as a container within another.
    containers! {
        serialize_seq(len: Option<usize>) -> SerializeSeq + 1
        serialize_map(len: Option<usize>) -> SerializeMap + 1
        serialize_tuple(len: usize) -> SerializeTuple + 1
        serialize_struct(name: Str, len: usize) -> SerializeStruct + 1
        serialize_tuple_struct(name: Str, len: usize) -> SerializeTupleStruct + 1
        serialize_tuple_variant(name: Str, index: u32, variant: Str, len: usize) -> SerializeTupleVariant + 2
        serialize_struct_variant(name: Str, index: u32, variant: Str, len: usize) -> SerializeStructVariant + 2
    }

    fn is_human_readable(&self) -> bool {
        self.0.is_human_readable()
    }
}

macro_rules! parts {
    ($($part:ident { $($method:ident($($key:ident)?))* })*) => {$(
        impl<S: ser::$part> ser::$part for Nested<S> {
            type Ok = S::Ok;
            type Error = S::Error;

            $(
                #[inline]
                fn $method<T: Serialize + ?Sized>(&mut self, $($key: Str,)? value: &T) -> Result<(), S::Error> {
                    self.0.$method($($key,)? &Nested(value, self.1))
                }
            )*

            #[inline]
            fn end(self) -> Result<S::Ok, S::Error> {
                self.0.end()
            }
        }
    )*};
}

parts! {
    SerializeSeq { serialize_element() }
    SerializeMap { serialize_key() serialize_value() }
    SerializeTuple { serialize_element() }
    SerializeStruct { serialize_field(key) }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeStructVariant { serialize_field(key) }
}
