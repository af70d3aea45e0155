//! Messages to and from Python: a tag, the lengths, a text of JSON, and bytes. `_wire.py` is the other side.

use std::io::{self, Read, Write};

use serde::{Serialize, de::DeserializeOwned};

pub mod tag {
    /// A value that is all in the text.
    pub const PLAIN: u8 = b'v';
    pub const PICKLED: u8 = b'p';
    pub const ERROR: u8 = b'e';
    /// No value, or no more of them.
    pub const END: u8 = b'.';
    /// The index of the result that follows.
    pub const INDEX: u8 = b'i';
    pub const FUNCTION: u8 = b'f';
    /// The task's process now prints to other files.
    pub const NEW_LOGS: u8 = b'l';
    pub const REQUEST: u8 = b'r';
    /// The state that was offered for a checkpoint is wanted.
    pub const DUMP: u8 = b'd';
    pub const STOPPED: u8 = b's';
    pub const PRUNED: u8 = b'x';
}

pub struct Frame {
    pub tag: u8,
    text: Vec<u8>,
    pub bytes: Vec<u8>,
}

impl Frame {
    pub fn read(mut from: impl Read) -> io::Result<Self> {
        let (mut tag, mut lengths) = ([0], [[0; 8]; 2]);
        from.read_exact(&mut tag)?;
        from.read_exact(lengths.as_flattened_mut())?;
        let [text, bytes] = lengths.map(u64::from_le_bytes).map(|length| {
            let mut part = Vec::with_capacity(length.min(1 << 20) as usize);
            match from.by_ref().take(length).read_to_end(&mut part)? as u64 == length {
                true => Ok(part),
                false => Err(io::Error::from(io::ErrorKind::UnexpectedEof)),
            }
        });
        Ok(Self { tag: tag[0], text: text?, bytes: bytes? })
    }

    pub fn parse<T: DeserializeOwned>(&self) -> io::Result<T> {
        // A place in this text would mean nothing to the user.
        let plain = |why: serde_json::Error| {
            why.to_string().replace(&format!(" at line {} column {}", why.line(), why.column()), "")
        };
        serde_json::from_slice(&self.text).map_err(|why| io::Error::other(plain(why)))
    }
}

pub fn write(to: &mut impl Write, tag: u8, text: &impl Serialize, bytes: &[u8]) -> io::Result<()> {
    let text = serde_json::to_vec(text)?;
    let lengths = [text.len(), bytes.len()].map(|length| (length as u64).to_le_bytes());
    [&[tag], lengths.as_flattened(), &text, bytes]
        .into_iter()
        .try_for_each(|part| to.write_all(part))?;
    to.flush()
}
