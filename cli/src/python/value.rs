//! Python's objects and exceptions, as a job's folder holds them.

use std::{
    fmt,
    io::{self, Write},
};

use sendoff::{
    __private::{Lenient, captured},
    JobId, Value,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::ByteBuf;

use super::frames::{self, Frame, tag};

#[derive(Debug, Default, Deserialize)]
pub struct Pickle {
    /// What the command prints in its place.
    shown: Value,
    #[serde(default)]
    python_pickle: ByteBuf,
    /// Equal objects may have different pickles, so a cache and a key compare this. It is not stored.
    #[serde(default)]
    digest: Option<String>,
    /// The jobs whose handles are in it. They are not stored either.
    #[serde(default)]
    parents: Vec<JobId>,
}

#[derive(Serialize, Deserialize)]
struct Stored<Shown, Bytes> {
    shown: Shown,
    python_pickle: Bytes,
}

#[derive(Debug)]
pub enum Object {
    /// A number, a text and the like, or any result of a job that is not Python's.
    Plain(Value),
    Pickled(Pickle),
}

impl Object {
    pub fn of(frame: Frame) -> io::Result<Self> {
        match frame.tag {
            tag::PLAIN => frame.parse().map(Self::Plain),
            tag::PICKLED => {
                let about: Pickle = frame.parse()?;
                Ok(Self::Pickled(Pickle { python_pickle: frame.bytes.into(), ..about }))
            }
            _ => Err(io::Error::other(frame.parse::<Exception>()?.message)),
        }
    }

    pub fn send(&self, to: &mut impl Write) -> io::Result<()> {
        match self {
            Self::Plain(value) => frames::write(to, tag::PLAIN, value, &[]),
            Self::Pickled(pickle) => frames::write(to, tag::PICKLED, &(), &pickle.python_pickle),
        }
    }
}

impl Serialize for Object {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Plain(value) => value.serialize(to),
            // The list keeps it apart from a plain text.
            Self::Pickled(pickle) if captured::is_for_a_fingerprint() => {
                [&pickle.digest].serialize(to)
            }
            Self::Pickled(Pickle { shown, python_pickle, parents, .. }) => {
                parents.iter().copied().for_each(captured::note);
                Stored { shown, python_pickle }.serialize(to)
            }
        }
    }
}

impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Either {
            Pickled(Stored<Value, ByteBuf>),
            Plain(Lenient),
        }
        Ok(match Either::deserialize(from)? {
            Either::Plain(Lenient(value)) => Self::Plain(value),
            Either::Pickled(Stored { shown, python_pickle }) => {
                Self::Pickled(Pickle { shown, python_pickle, ..Pickle::default() })
            }
        })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Exception {
    /// Such as `ValueError: diverged`.
    pub message: String,
    #[serde(default)]
    pub traceback: String,
    #[serde(default)]
    object: Option<Object>,
}

impl Exception {
    pub fn of(frame: Frame) -> io::Result<Self> {
        let about: Self = frame.parse()?;
        let pickle = Pickle { python_pickle: frame.bytes.into(), ..Pickle::default() };
        Ok(Self { object: Some(Object::Pickled(pickle)), ..about })
    }

    pub fn pickle(&self) -> &[u8] {
        match &self.object {
            Some(Object::Pickled(pickle)) => &pickle.python_pickle,
            _ => &[],
        }
    }
}

impl fmt::Display for Exception {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Exception {}
