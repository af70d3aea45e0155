//! What travels over the connection: frames of a number, a length and MessagePack.

use std::{
    io::{self, Read, Write},
    ops::Range,
    path::PathBuf,
};

use sendoff_store::{Codec, codec, error};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::site::{Errand, Place};
use crate::{Error, ErrorKind, JobId, Result, link::Call};

pub(crate) use sendoff_store::error::SentError;

/// The number of a frame that only shows that the agent is alive.
pub(super) const HEARTBEAT: u64 = 0;

/// A job, by its folder as the user gave it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Address {
    pub folder: PathBuf,
    pub id: JobId,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Errand(Box<Place>, Errand),
    Call(Address, Call),
    Outcomes(Address, Range<u64>, u32),
    /// Everything that is waited for. The answer has each span's first unfinished item.
    Poll(Vec<(Address, Vec<Range<u64>>)>),
    /// Does the request once, however often it is sent under this token.
    Once {
        folder: PathBuf,
        token: String,
        request: Box<Request>,
    },
    /// The answer to that token has arrived.
    Forget {
        folder: PathBuf,
        token: String,
    },
}

pub(super) type Reply = Result<serde_bytes::ByteBuf, SentError>;

fn garbled(why: String) -> Error {
    error::new(ErrorKind::Data, format!("a message to or from the login node is garbled: {why}"))
}

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    codec::encode(Codec::MessagePack, value, &mut bytes).map_err(garbled).map(|()| bytes)
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    codec::decode(Codec::MessagePack, bytes).map_err(garbled)
}

pub(super) fn write_frame(mut to: impl Write, number: u64, body: &[u8]) -> io::Result<()> {
    to.write_all([number.to_le_bytes(), (body.len() as u64).to_le_bytes()].as_flattened())?;
    to.write_all(body)
}

pub(super) fn read_frame(mut from: impl Read) -> io::Result<(u64, Vec<u8>)> {
    let mut head = [[0; 8]; 2];
    from.read_exact(head.as_flattened_mut())?;
    let ([number, length], mut body) = (head.map(u64::from_le_bytes), Vec::new());
    // A value has a limit, so a longer frame is a stream that something else has written into.
    if length > 2 * codec::MAX_VALUE_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    match from.take(length).read_to_end(&mut body)? as u64 == length {
        true => Ok((number, body)),
        false => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

#[cfg(test)]
mod tests {
    use sendoff_backend::Settings;
    use sendoff_testing::fuzz_bytes;

    use super::*;
    use crate::Options;

    /// A decoder may reserve 1 MiB for each list or string whose length it is told.
    const ALLOWANCE: u64 = 8 << 20;

    fn requests() -> Vec<Vec<u8>> {
        let address = || Address { folder: "logs".into(), id: sendoff_store::id::generate() };
        let settings = Settings::from(Options::new().name("a").component(Options::new().cpus(2)));
        let place = Place { folder: "logs".into(), backend: None, settings };
        let request = Request::Errand(place.into(), Errand::Find("name".into())).into();
        let requests = [
            Request::Once { folder: "logs".into(), token: "token".into(), request },
            Request::Outcomes(address(), 0..9, 0),
            Request::Poll(vec![(address(), vec![0..1, 5..u64::MAX])]),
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
        let failed =
            error::failed(crate::Failure::Task { chain: vec!["why".into()] }, "it failed".into());
        let replies: [Reply; 2] = [Ok(vec![1, 2, 3].into()), Err(failed.into())];
        let samples = [requests(), replies.map(|reply| encode(&reply).unwrap()).into()].concat();
        fuzz_bytes(&samples, ALLOWANCE, |body| {
            let errors = [decode::<Request>(body).err(), decode::<Reply>(body).err()];
            assert!(errors.iter().flatten().all(|error| error.kind() == ErrorKind::Data));
        });
    }

    #[test]
    fn a_request_that_nests_without_end_is_garbled() {
        let once = &requests()[0];
        let inner = once.windows(7).position(|key| key == b"request").unwrap() + 7;
        let nested = [&once[..inner].repeat(100_000), &once[inner..]].concat();
        assert_eq!(
            decode::<Request>(&nested).err().map(|error| error.kind()),
            Some(ErrorKind::Data)
        );
    }
}
