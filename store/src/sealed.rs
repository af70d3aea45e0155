//! A file that holds one encoded value behind a checksummed header.
//!
//! Values stream to and from the file, so a large one is never in memory twice.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Codec, IoContext, PendingFile, Result, codec, err, error, failpoint, files, files::READABLE,
    format,
};

/// The preamble, the label's length, the body's length and checksum, and the header's checksum.
const HEADER_BYTES: usize = format::PREAMBLE_BYTES + 4 + 8 + 4 + 4;
const BUFFER_BYTES: usize = 64 << 10;

/// What a file says of its value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    pub codec: Codec,
    /// For messages only: a value may be read as any type that it decodes as.
    #[serde(rename = "type")]
    pub type_name: String,
    /// For a checkpoint, how long the item's file of metrics was when it was saved.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metrics_bytes: Option<u64>,
}

impl Label {
    pub fn of<T: ?Sized>(codec: Codec) -> Self {
        Self { codec, type_name: std::any::type_name::<T>().to_owned(), metrics_bytes: None }
    }

    pub fn cannot_encode(&self, why: &str) -> crate::Error {
        err!(Data, "cannot encode a {}: {why}", self.type_name)
    }

    /// Appends a value that has this label to `buffer`.
    pub fn encode(&self, value: &impl Serialize, buffer: &mut Vec<u8>) -> Result<()> {
        codec::encode(self.codec, value, buffer).map_err(|why| self.cannot_encode(&why))
    }

    /// Decodes a value that has this label. `what` names it in an error.
    pub fn decode<T: DeserializeOwned>(
        &self,
        from: impl Read,
        what: &dyn std::fmt::Display,
    ) -> Result<T> {
        codec::decode(self.codec, from).map_err(|why| {
            let (stored, asked) = (&self.type_name, std::any::type_name::<T>());
            err!(Data, "{what} holds a {stored}, which does not decode as {asked}: {why}")
        })
    }
}

/// Counts and checksums what passes, and keeps the error that an encoder would turn into text.
pub struct ChecksumWriter<'a> {
    file: &'a File,
    bytes: u64,
    checksum: crc32fast::Hasher,
    failed: Option<io::Error>,
}

impl Write for ChecksumWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.bytes += bytes.len() as u64;
        self.checksum.update(bytes);
        failpoint::write_all(self.file, bytes)
            .map(|()| bytes.len())
            .map_err(|cause| self.failed.insert(cause).kind().into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Where an encoder writes.
pub type Sink<'a> = BufWriter<ChecksumWriter<'a>>;

/// Writes what `encode` produces, ready to be committed at `path`.
pub fn pending(
    path: &Path,
    label: &Label,
    encode: impl FnOnce(&mut Sink) -> Result<(), String>,
) -> Result<PendingFile> {
    let text = serde_json::to_vec(label).doing("write", path)?;
    let draft = PendingFile::new(path, READABLE)?;
    let mut file = draft.file();
    file.seek(SeekFrom::Start((HEADER_BYTES + text.len()) as u64)).doing("write", path)?;

    let counter = ChecksumWriter { file, bytes: 0, checksum: Default::default(), failed: None };
    let mut sink = BufWriter::with_capacity(BUFFER_BYTES, counter);
    let encoded = encode(&mut sink).and_then(|()| sink.flush().map_err(|why| why.to_string()));
    let (counter, _) = sink.into_parts();
    if let Some(cause) = counter.failed {
        return Err(error::io("write", path, cause));
    }
    encoded.map_err(|why| label.cannot_encode(&why))?;

    let mut header = format::preamble();
    header.extend((text.len() as u32).to_le_bytes());
    header.extend(counter.bytes.to_le_bytes());
    header.extend(counter.checksum.finalize().to_le_bytes());
    header.extend(format::checksum(&[&header, &text]));
    header.extend(text);
    failpoint::step();
    file.write_all_at(&header, 0).doing("write", path)?;
    Ok(draft)
}

pub fn write<T: Serialize + ?Sized>(path: &Path, codec: Codec, value: &T) -> Result<()> {
    write_as(path, &Label::of::<T>(codec), value)
}

pub fn write_as<T: Serialize + ?Sized>(path: &Path, label: &Label, value: &T) -> Result<()> {
    pending(path, label, |sink| codec::encode(label.codec, value, sink))?.replace()
}

/// A file whose checksums hold, positioned at its value.
pub struct Sealed {
    pub label: Label,
    pub path: PathBuf,
    /// The length of the encoded value.
    pub bytes: u64,
    pub body: BufReader<File>,
}

impl Sealed {
    /// Reads only the label, however large the value is.
    pub fn label(path: &Path) -> Result<Label> {
        Self::open_header(path).map(|(file, _)| file.label)
    }

    /// Gives the file, and the checksum that its body should have.
    fn open_header(path: &Path) -> Result<(Self, [u8; 4])> {
        let file = files::require(path)?;
        let mut body = BufReader::with_capacity(BUFFER_BYTES, file);
        let mut take = |bytes: u64| {
            let mut taken = Vec::new();
            body.by_ref().take(bytes).read_to_end(&mut taken).doing("read", path).map(|_| taken)
        };
        let header = take(HEADER_BYTES as u64)?;
        format::check_preamble(&header, path)?;
        let fields = || {
            let (label_bytes, rest) = header[format::PREAMBLE_BYTES..].split_first_chunk::<4>()?;
            let (body_bytes, rest) = rest.split_first_chunk::<8>()?;
            let (body_sum, rest) = rest.split_first_chunk::<4>()?;
            Some((*label_bytes, *body_bytes, *body_sum, *rest.first_chunk::<4>()?))
        };
        let (label_bytes, body_bytes, body_sum, header_sum) =
            fields().ok_or_else(|| error::damaged(path, "it is cut short"))?;
        let text = take(u64::from(u32::from_le_bytes(label_bytes)).min(1 << 20))?;
        if format::checksum(&[&header[..HEADER_BYTES - 4], &text]) != header_sum {
            return Err(error::damaged(path, "its header's checksum is wrong"));
        }
        let label = serde_json::from_slice(&text).map_err(|why| error::damaged(path, why))?;
        let bytes = u64::from_le_bytes(body_bytes);
        Ok((Self { label, path: path.to_owned(), bytes, body }, body_sum))
    }

    /// Checks the whole file first, so that no decoder ever sees damaged bytes.
    pub fn open(path: &Path) -> Result<Self> {
        let (mut file, body_sum) = Self::open_header(path)?;
        let (body, mut bytes, mut checksum) = (&mut file.body, 0, crc32fast::Hasher::new());
        let start = body.stream_position().doing("read", path)?;
        while let chunk @ [_, ..] = body.fill_buf().doing("read", path)? {
            checksum.update(chunk);
            let read = chunk.len();
            bytes += read as u64;
            body.consume(read);
        }
        if bytes != file.bytes || checksum.finalize().to_le_bytes() != body_sum {
            return Err(error::damaged(path, "its length or checksum is wrong"));
        }
        body.seek(SeekFrom::Start(start)).doing("read", path)?;
        Ok(file)
    }

    pub fn decode<T: DeserializeOwned>(self) -> Result<T> {
        self.label.decode(self.body, &self.path.display())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_type_is_named() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("value");
        write(&path, Codec::MessagePack, "text").unwrap();
        let message = Sealed::open(&path).unwrap().decode::<u64>().unwrap_err().to_string();
        assert!(message.contains("holds a str, which does not decode as u64"), "{message}");
    }
}
