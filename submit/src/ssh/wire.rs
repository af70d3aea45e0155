//! What travels over the connection. Each frame holds MessagePack and then a request's number.

use std::{
    io::{self, Read, Write},
    path::PathBuf,
};

use sendoff_store::{Codec, Error, Result, SentError, codec, err, frames};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;

/// The role in which this program is started on the login node.
pub(crate) const AGENT_ROLE: &str = "agent";
/// The last line that the agent prints before its first frame.
pub(crate) const GREETING: &str = "sendoff-agent";
/// The number of a frame that only shows that the agent is alive.
pub(crate) const HEARTBEAT: u64 = 0;
/// No message is this long, so a longer frame means that something else has written into the stream.
const MAX_FRAME_BYTES: u64 = 2 * codec::MAX_VALUE_BYTES;

/// What to do with a request that is sent again, because the connection dropped before its reply.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Repeat {
    /// Run it again, since that does no harm.
    Rerun,
    /// Give the first agent's reply. If that agent died first, run it again to complete it.
    Complete,
    /// Give the first agent's reply. If that agent died first, fail, since it may have taken effect.
    Refuse,
}

/// The folder and the name under which the reply to a request is kept.
pub(crate) type RequestToken = (PathBuf, String);

#[derive(Serialize, Deserialize)]
pub(crate) enum AgentRequest {
    Run {
        operation: String,
        arguments: ByteBuf,
        /// It is `None` for an operation that may simply be run again.
        once: Option<(RequestToken, Repeat)>,
        /// The numbers of the leases that the client has dropped since its last request.
        released: Vec<u64>,
    },
    /// The reply that is kept under this token has arrived.
    Forget(RequestToken),
}

/// The stack of a request's thread. A debug build needs this to decode the deepest nesting allowed.
pub(crate) const REQUEST_STACK_BYTES: usize = 16 << 20;

pub(crate) type AgentReply = Result<ByteBuf, SentError>;

pub(crate) fn garbled(why: String) -> Error {
    err!(Data, "a message to or from the login node is garbled: {why}")
}

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    codec::encode(Codec::MessagePack, value, &mut bytes).map_err(garbled).map(|()| bytes)
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    codec::decode(Codec::MessagePack, bytes).map_err(garbled)
}

pub(crate) fn write_frame(to: impl Write, number: u64, body: &[u8]) -> io::Result<()> {
    frames::write_bytes(to, MAX_FRAME_BYTES, &[body, &number.to_le_bytes()])
}

pub(crate) fn read_frame(from: impl Read) -> io::Result<(u64, Vec<u8>)> {
    let mut frame = frames::read_bytes(from, MAX_FRAME_BYTES)?;
    let (body, number) = frame.split_last_chunk().ok_or(io::ErrorKind::InvalidData)?;
    let number = u64::from_le_bytes(*number);
    frame.truncate(body.len());
    Ok((number, frame))
}

#[cfg(test)]
mod tests {
    use sendoff_backend::{Options, Settings};
    use sendoff_store::{ErrorKind, error};
    use sendoff_testing::fuzz_bytes;

    use super::*;

    /// A decoder may reserve 1 MiB for each list or string whose length it is told.
    const ALLOWANCE: u64 = 8 << 20;

    fn arguments() -> Vec<u8> {
        encode(&Settings::from(Options::new().name("a").component(Options::new().cpus(2)))).unwrap()
    }

    fn requests() -> Vec<Vec<u8>> {
        let token = || ("a folder of jobs".into(), "token".into());
        let run = |once, released| AgentRequest::Run {
            operation: "find".into(),
            arguments: arguments().into(),
            once,
            released,
        };
        let requests = [
            run(Some((token(), Repeat::Refuse)), Vec::new()),
            run(None, vec![1, u64::MAX]),
            AgentRequest::Forget(token()),
        ];
        requests.iter().map(|request| encode(request).unwrap()).collect()
    }

    #[test]
    fn fuzz_the_frames() {
        let mut stream = Vec::new();
        (1..)
            .zip(requests())
            .for_each(|(at, body)| write_frame(&mut stream, at, &body[..20]).unwrap());
        fuzz_bytes(&[stream], 0, |stream| {
            let (mut rest, mut again) = (stream, Vec::new());
            while let Ok((number, body)) = read_frame(&mut rest) {
                write_frame(&mut again, number, &body).unwrap();
            }
            assert!(stream.starts_with(&again));
        });
    }

    #[test]
    fn fuzz_the_requests_and_replies() {
        let failure = sendoff_store::Failure::Task { chain: vec!["why".into()] };
        let failed = error::failed(failure, None, "it failed".into());
        let replies: [AgentReply; 2] = [Ok(vec![1, 2, 3].into()), Err(failed.into())];
        let replies = replies.map(|reply| encode(&reply).unwrap());
        fuzz_bytes(&[requests(), replies.into(), vec![arguments()]].concat(), ALLOWANCE, |body| {
            let errors = [
                decode::<AgentRequest>(body).err(),
                decode::<AgentReply>(body).err(),
                decode::<Settings>(body).err(),
            ];
            assert!(errors.iter().flatten().all(|error| error.kind() == ErrorKind::Data));
        });
    }

    #[test]
    fn a_request_that_nests_without_end_is_garbled() {
        let nested = |depth| [b"\x81\xaacomponents\x91".repeat(depth), vec![0x80]].concat();
        assert!(decode::<Settings>(&nested(1)).is_ok());
        let decode = move || decode::<Settings>(&nested(100_000)).err().map(|error| error.kind());
        let thread = std::thread::Builder::new().stack_size(REQUEST_STACK_BYTES).spawn(decode);
        assert_eq!(thread.unwrap().join().unwrap(), Some(ErrorKind::Data));
    }
}
