//! Messages in a stream of bytes: a length, then MessagePack.

use std::io::{self, ErrorKind, Write};

use serde::{Serialize, de::DeserializeOwned};

/// The most bytes of one task with its captures, one input or one result.
pub const MAX_VALUE_BYTES: usize = 256 << 20;
/// One value of the largest size, and the small ones that may share its batch.
const MAX_FRAME_BYTES: usize = MAX_VALUE_BYTES + (4 << 20);
/// An empty buffer keeps no more than this, so that one large value does not weigh for ever.
const KEPT_BYTES: usize = 64 << 10;

/// Bytes that are waiting to be decoded, or to be sent.
#[derive(Default)]
pub(super) struct Frames {
    bytes: Vec<u8>,
    used: usize,
}

impl Frames {
    pub fn is_empty(&self) -> bool {
        self.used == self.bytes.len()
    }

    pub fn push(&mut self, message: &impl Serialize) -> io::Result<()> {
        let start = self.buffer().len();
        self.bytes.extend([0; 4]);
        let encoded = rmp_serde::encode::write(&mut self.bytes, message).map_err(io::Error::other);
        let length = self.bytes.len() - start - 4;
        self.bytes[start..start + 4].copy_from_slice(&(length as u32).to_le_bytes());
        encoded.and(check(length)).inspect_err(|_| self.bytes.truncate(start))
    }

    /// The next message, if all of it has come.
    pub fn pop<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some((length, rest)) = self.bytes[self.used..].split_first_chunk() else {
            return Ok(None);
        };
        let length = u32::from_le_bytes(*length) as usize;
        check(length)?;
        let Some(frame) = rest.get(..length) else { return Ok(None) };
        let message = rmp_serde::from_slice(frame).map_err(io::Error::other)?;
        self.consume(4 + length);
        Ok(Some(message))
    }

    /// Where more bytes are appended.
    pub fn buffer(&mut self) -> &mut Vec<u8> {
        if self.used > self.bytes.len() / 2 {
            self.bytes.drain(..std::mem::take(&mut self.used));
        }
        &mut self.bytes
    }

    /// Writes as much as `to` takes.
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

fn check(length: usize) -> io::Result<()> {
    match length > MAX_FRAME_BYTES {
        true => Err(io::Error::other(format!("a frame of {length} bytes is over the limit"))),
        false => Ok(()),
    }
}

/// Reads once. It gives no bytes if there are none yet, and an error at the end of the stream.
pub(super) fn read_some(mut from: impl io::Read, scratch: &mut [u8]) -> io::Result<&[u8]> {
    match from.read(scratch) {
        Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")),
        Ok(read) => Ok(&scratch[..read]),
        Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(&[])
        }
        Err(cause) => Err(cause),
    }
}

#[cfg(test)]
mod tests {
    use sendoff_store::{Cause, Failure};

    use super::*;
    use crate::pool::wire::{CallOutcome, CallSpec, FromWorker, Hello, ToWorker};

    #[test]
    fn messages_survive_being_cut_anywhere() {
        let mut random = fastrand::Rng::with_seed(7);
        let sent: Vec<String> = (0..200).map(|_| "x".repeat(random.usize(..300))).collect();
        let (mut out, mut stream) = (Frames::default(), Vec::new());
        sent.iter().for_each(|message| out.push(message).unwrap());
        out.write_to(&mut stream).unwrap();

        let (mut frames, mut received, mut rest) = (Frames::default(), Vec::new(), &stream[..]);
        while !rest.is_empty() {
            let piece = rest.split_off(..random.usize(1..400).min(rest.len())).unwrap();
            frames.buffer().extend(piece);
            received.extend(std::iter::from_fn(|| frames.pop::<String>().unwrap()));
        }
        assert_eq!(received, sent);
    }

    #[test]
    fn a_length_over_the_limit_is_refused_before_its_bytes_come() {
        let mut frames = Frames::default();
        frames.buffer().extend((MAX_FRAME_BYTES as u32 + 1).to_le_bytes());
        assert!(frames.pop::<()>().unwrap_err().to_string().contains("over the limit"));
    }

    /// Damages messages within their frames, and the stream around them.
    fn fuzz_as<T: Serialize + DeserializeOwned>(messages: &[T]) {
        let samples: Vec<_> = messages.iter().map(|it| rmp_serde::to_vec(it).unwrap()).collect();
        // serde reserves up to 1 MiB for a list whose length it is told.
        sendoff_testing::fuzz_bytes(&samples, 2 << 20, |body| {
            let framed = [&(body.len() as u32).to_le_bytes(), body].concat();
            for stream in [&framed[..], &framed[1..], body] {
                let mut frames = Frames::default();
                frames.buffer().extend(stream);
                while let Ok(Some(message)) = frames.pop::<T>() {
                    let mut again = Frames::default();
                    again.push(&message).unwrap();
                    assert!(again.pop::<T>().unwrap().is_some() && again.is_empty());
                }
            }
        });
    }

    #[test]
    fn fuzz_the_orders() {
        let call = CallSpec { id: 7, attempt: 1, map: Some(2), bytes: vec![1, 2, 3].into() };
        let run = ToWorker::Run { gpus: 1, calls: vec![call; 2] };
        fuzz_as(&[
            run,
            ToWorker::Define(2, vec![9; 40].into()),
            ToWorker::Cancel(7),
            ToWorker::Heartbeat,
        ]);
    }

    #[test]
    fn fuzz_the_reports() {
        let hello = Hello {
            worker_id: 1,
            job: sendoff_store::id::generate(),
            node: "n1".into(),
            log: "/logs/1.log".into(),
            cpus: 4,
            gpus: 0,
            memory: 1 << 33,
            time_left: Some(std::time::Duration::MAX),
        };
        let failure = Failure::Task { chain: vec!["outer".into(), "inner".into()] };
        fuzz_as(&[
            FromWorker::Hello(hello.into()),
            FromWorker::Ended(7, CallOutcome::Value(vec![1; 20].into()), 300),
            FromWorker::Ended(7, CallOutcome::Failed(failure.into(), "its log".into()), 300),
            FromWorker::Stopping(Cause::Preempted),
        ]);
    }
}
