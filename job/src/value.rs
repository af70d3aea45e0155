//! Decoding results, also as JSON where JSON has no word for what they hold.

use std::{fmt, io::Read};

use sendoff_store::{Codec, Error, JobId, Label, Result, TypedError, bail, err, error, json};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::Value;

/// The field that holds a Python object's pickle.
const PICKLE: &str = "python_pickle";

/// Whether an encoded value may have a part that its JSON leaves out.
pub(crate) fn may_hold_a_pickle(bytes: &[u8]) -> bool {
    bytes.windows(PICKLE.len()).any(|part| part == PICKLE.as_bytes())
}

/// Names a value in a message, without making the text unless there is one.
pub struct ValueName(pub &'static str, pub JobId);

impl fmt::Display for ValueName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} of job {}", self.0, self.1)
    }
}

pub fn decode<R: DeserializeOwned>(
    label: &Label,
    from: impl Read,
    what: &dyn fmt::Display,
) -> Result<R> {
    // By name, since a `TypeId` would make every result type `'static`.
    if std::any::type_name::<R>() != std::any::type_name::<Value>() {
        return label.decode(from, what);
    }
    if label.codec != Codec::MessagePack {
        let cure = format!("read it in Rust, as a {}", label.type_name);
        bail!(Data, "{what} is in bincode, which cannot be shown as JSON; {cure}");
    }
    let Lenient(value) = label.decode(from, what)?;
    R::deserialize(value).map_err(|why| err!(Data, "{what} is not JSON: {why}"))
}

/// An error of the user's own type, as JSON.
pub(crate) fn of_typed_error(typed: &TypedError) -> Option<Value> {
    decode(&Label::of::<()>(Codec::MessagePack), &typed.value[..], &"the error").ok()
}

/// The same for the error of a failed job.
pub fn error_as_json(error: &Error) -> Option<Value> {
    error::typed(error).and_then(of_typed_error)
}

/// JSON in which bytes are numbers, keys of any type are text, and a float that is not finite is its name.
///
/// A Python object is its field `shown`, and its pickle is left out.
pub struct Lenient(pub Value);

impl<'de> Deserialize<'de> for Lenient {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(LenientVisitor).map(Self)
    }
}

struct LenientVisitor;

macro_rules! as_it_is {
    ($($method:ident: $kind:ty),*) => {$(
        fn $method<E>(self, value: $kind) -> Result<Value, E> {
            Ok(value.into())
        }
    )*};
}

impl<'de> Visitor<'de> for LenientVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    as_it_is!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_str: &str, visit_bytes: &[u8]);

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(json::number(value))
    }

    /// By its shortest digits, so that 0.1 is not shown as 0.10000000149011612.
    fn visit_f32<E>(self, value: f32) -> Result<Value, E> {
        Ok(value.to_string().parse::<f64>().map_or(Value::Null, json::number))
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .map(|item| item.map(|Lenient(value)| value))
            .collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut object = serde_json::Map::new();
        while let Some(Lenient(key)) = entries.next_key()? {
            if key == PICKLE
                && object.len() == 1
                && let Some(shown) = object.remove("shown")
            {
                return entries.next_value::<IgnoredAny>().map(|_| shown);
            }
            let Lenient(value) = entries.next_value()?;
            object.insert(key.as_str().map_or_else(|| key.to_string(), str::to_owned), value);
        }
        Ok(object.into())
    }
}
