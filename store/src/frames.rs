//! Messages in a stream of bytes, between processes of the same build.
//!
//! A frame is a length of eight little-endian bytes and then a body. The caller gives the largest
//! body that it accepts, and a longer one is `InvalidData` before any of it is read.
//!
//! The functions block, and [`FrameBuffer`] is for streams that must not. A message is encoded as
//! MessagePack without field names, so a type that skips fields must travel as bytes instead.

use std::io::{self, ErrorKind, Read, Write};

use serde::{Serialize, de::DeserializeOwned};

const HEADER_BYTES: usize = size_of::<u64>();
/// The capacity that an empty buffer keeps, so that one large message does not hold memory for ever.
const KEPT_BYTES: usize = 64 << 10;

/// Writes one frame whose body is `parts`, one after another.
pub fn write_bytes(mut to: impl Write, limit: u64, parts: &[&[u8]]) -> io::Result<()> {
    let length = parts.iter().map(|part| part.len() as u64).sum();
    to.write_all(&check(length, limit)?.to_le_bytes())?;
    parts.iter().try_for_each(|part| to.write_all(part))
}

/// Reads the body of one frame. The end of the stream is `UnexpectedEof`.
pub fn read_bytes(mut from: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut header = [0; HEADER_BYTES];
    from.read_exact(&mut header)?;
    let length = check(u64::from_le_bytes(header), limit)?;
    // The body grows as its bytes come, so a false length allocates next to nothing.
    let mut body = Vec::with_capacity(length.min(1024) as usize);
    match from.take(length).read_to_end(&mut body)? as u64 == length {
        true => Ok(body),
        false => Err(ErrorKind::UnexpectedEof.into()),
    }
}

/// Encodes a message and writes it as one frame, in a single write.
pub fn write(mut to: impl Write, limit: u64, message: &impl Serialize) -> io::Result<()> {
    let mut frame = FrameBuffer::new(limit);
    frame.push(message)?;
    to.write_all(&frame.bytes)
}

/// Reads one frame and decodes its message.
pub fn read<T: DeserializeOwned>(from: impl Read, limit: u64) -> io::Result<T> {
    decode(&read_bytes(from, limit)?)
}

/// Reads once. It gives no bytes if there are none yet, and an error at the end of the stream.
pub fn read_some(mut from: impl Read, scratch: &mut [u8]) -> io::Result<&[u8]> {
    match from.read(scratch) {
        Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")),
        Ok(read) => Ok(&scratch[..read]),
        Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(&[])
        }
        Err(cause) => Err(cause),
    }
}

/// One direction of a stream: frames that wait to be sent, or bytes that wait to be decoded.
pub struct FrameBuffer {
    bytes: Vec<u8>,
    /// How many bytes at the front have already been sent or decoded.
    used: usize,
    limit: u64,
}

impl FrameBuffer {
    pub fn new(limit: u64) -> Self {
        Self { bytes: Vec::new(), used: 0, limit }
    }

    pub fn is_empty(&self) -> bool {
        self.used == self.bytes.len()
    }

    /// Appends a message. One that is refused leaves the buffer as it was.
    pub fn push(&mut self, message: &impl Serialize) -> io::Result<()> {
        let start = self.buffer().len();
        self.bytes.extend([0; HEADER_BYTES]);
        let encoded = rmp_serde::encode::write(&mut self.bytes, message).map_err(io::Error::other);
        let length = (self.bytes.len() - start - HEADER_BYTES) as u64;
        self.bytes[start..][..HEADER_BYTES].copy_from_slice(&length.to_le_bytes());
        encoded.and(check(length, self.limit).map(drop)).inspect_err(|_| self.bytes.truncate(start))
    }

    /// Takes the next message, if all of it has come.
    pub fn pop<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some((header, rest)) = self.bytes[self.used..].split_first_chunk() else {
            return Ok(None);
        };
        let length = check(u64::from_le_bytes(*header), self.limit)? as usize;
        let Some(body) = rest.get(..length) else { return Ok(None) };
        let message = decode(body)?;
        self.consume(HEADER_BYTES + length);
        Ok(Some(message))
    }

    /// The vector to which received bytes are appended.
    pub fn buffer(&mut self) -> &mut Vec<u8> {
        if self.used > self.bytes.len() / 2 {
            self.bytes.drain(..std::mem::take(&mut self.used));
        }
        &mut self.bytes
    }

    /// Writes as much as `to` takes without blocking, and keeps the rest.
    pub fn write_to(&mut self, mut to: impl Write) -> io::Result<()> {
        while !self.is_empty() {
            match to.write(&self.bytes[self.used..]) {
                Ok(0) => break,
                Ok(written) => self.consume(written),
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => break,
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }

    fn consume(&mut self, count: usize) {
        self.used += count;
        if self.is_empty() {
            self.used = 0;
            self.bytes.clear();
            self.bytes.shrink_to(KEPT_BYTES);
        }
    }
}

fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    rmp_serde::from_slice(body).map_err(|why| io::Error::new(ErrorKind::InvalidData, why))
}

fn check(length: u64, limit: u64) -> io::Result<u64> {
    let refusal = || format!("a frame of {length} bytes is over the limit of {limit}");
    match length > limit {
        true => Err(io::Error::new(ErrorKind::InvalidData, refusal())),
        false => Ok(length),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: u64 = 1 << 33;

    #[test]
    fn messages_survive_being_cut_anywhere() {
        let mut random = fastrand::Rng::with_seed(7);
        let sent: Vec<String> = (0..200).map(|_| "x".repeat(random.usize(..300))).collect();
        let (mut out, mut stream) = (FrameBuffer::new(LIMIT), Vec::new());
        sent[..100].iter().for_each(|message| out.push(message).unwrap());
        out.write_to(&mut stream).unwrap();
        sent[100..].iter().for_each(|message| write(&mut stream, LIMIT, message).unwrap());

        let (mut frames, mut received) = (FrameBuffer::new(LIMIT), Vec::new());
        let mut rest = &stream[..];
        while !rest.is_empty() {
            let piece = rest.split_off(..random.usize(1..400).min(rest.len())).unwrap();
            frames.buffer().extend(piece);
            received.extend(std::iter::from_fn(|| frames.pop::<String>().unwrap()));
        }
        assert_eq!(received, sent);

        let mut rest = &stream[..];
        let received = std::iter::from_fn(|| read::<String>(&mut rest, LIMIT).ok());
        assert_eq!(received.collect::<Vec<_>>(), sent);
    }

    #[test]
    fn a_length_over_the_limit_is_refused_before_its_bytes_come() {
        let (mut frames, header) = (FrameBuffer::new(LIMIT), (LIMIT + 1).to_le_bytes());
        frames.buffer().extend(header);
        assert!(frames.pop::<()>().unwrap_err().to_string().contains("over the limit"));
        assert_eq!(read_bytes(&header[..], LIMIT).unwrap_err().kind(), ErrorKind::InvalidData);
    }

    #[test]
    fn a_message_over_the_limit_is_not_sent() {
        let (mut frames, mut stream) = (FrameBuffer::new(4), Vec::new());
        assert!(frames.push(&"hello").is_err() && frames.is_empty());
        assert!(write_bytes(&mut stream, 4, &[b"he", b"llo"]).is_err() && stream.is_empty());
    }

    #[test]
    fn fuzz_the_frames() {
        let mut stream = Vec::new();
        (0..4).for_each(|at| write_bytes(&mut stream, LIMIT, &[&[at; 8], &[7; 20]]).unwrap());
        sendoff_testing::fuzz_bytes(&[stream], 0, |stream| {
            let (mut rest, mut again) = (stream, Vec::new());
            while let Ok(body) = read_bytes(&mut rest, LIMIT) {
                write_bytes(&mut again, LIMIT, &[&body]).unwrap();
            }
            assert!(stream.starts_with(&again));
        });
    }
}
