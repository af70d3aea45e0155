//! `sendoff serve-python`: takes the package's connections, which come as descriptors on standard input.

use std::{
    io::{self, BufReader, BufWriter, IoSliceMut},
    mem::MaybeUninit,
    os::unix::net::UnixStream,
    sync::RwLock,
};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use super::{
    frames::{self, Frame, tag},
    interpreter::IS_SERVER,
    requests::{Request, send_error},
};
use crate::{CliError, Exit, Result, Session};

/// Each submission holds this, so that one which has begun is completed when Python has gone.
static SUBMITTING: RwLock<()> = RwLock::new(());

#[derive(clap::Args)]
pub struct ServeArgs {}

impl ServeArgs {
    pub fn run(self, _: &Session) -> Result {
        IS_SERVER.get_or_init(|| ());
        let refuse =
            |cause| CliError::usage(format!("this verb is for the Python package alone: {cause}"));
        while let Some(connection) = accept().map_err(refuse)? {
            // Without a thread the connection closes, which Python reports.
            let _ = std::thread::Builder::new().spawn(|| converse(connection));
        }
        drop(SUBMITTING.write());
        Ok(Exit::SUCCESS)
    }
}

fn accept() -> io::Result<Option<UnixStream>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    loop {
        let (mut extras, mut byte) = (RecvAncillaryBuffer::new(&mut space), [0]);
        let receive = || {
            recvmsg(
                io::stdin(),
                &mut [IoSliceMut::new(&mut byte)],
                &mut extras,
                RecvFlags::CMSG_CLOEXEC,
            )
        };
        if rustix::io::retry_on_intr(receive)?.bytes == 0 {
            return Ok(None);
        }
        if let Some(RecvAncillaryMessage::ScmRights(mut sent)) = extras.drain().next()
            && let Some(connection) = sent.next()
        {
            return Ok(Some(connection.into()));
        }
    }
}

fn converse(connection: UnixStream) -> io::Result<()> {
    let (mut from, mut to) = (BufReader::new(connection.try_clone()?), BufWriter::new(connection));
    let answered =
        Frame::read(&mut from)?.parse::<Request>().map_err(Into::into).and_then(|request| {
            let _held = matches!(request, Request::Submit(_)).then(|| SUBMITTING.read());
            request.answer(from, &mut to)
        });
    match answered {
        Ok(()) => frames::write(&mut to, tag::END, &(), &[]),
        Err(error) => send_error(&mut to, error),
    }
}
