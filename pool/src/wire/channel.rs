//! Messages over TLS, on a socket that never blocks.

use std::{
    io::{self, ErrorKind, Read},
    net::{SocketAddr, TcpStream},
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::Duration,
};

use rustls::{ClientConnection, Connection, ServerConnection};
use sendoff_runner::wire::MAX_FRAME_BYTES;
use sendoff_store::{FrameBuffer, frames::read_some};
use serde::{Serialize, de::DeserializeOwned};

use super::secret::Secret;

pub use rustls::ServerConfig;

/// How much is read from a socket at a time.
pub const SCRATCH_BYTES: usize = 256 << 10;

pub struct Channel {
    socket: TcpStream,
    tls: Connection,
    incoming: FrameBuffer,
    outgoing: FrameBuffer,
}

impl Channel {
    fn new(socket: TcpStream, tls: Connection) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        let [incoming, outgoing] = [MAX_FRAME_BYTES; 2].map(FrameBuffer::new);
        Ok(Self { socket, tls, incoming, outgoing })
    }

    /// The hub's end. The handshake goes on in `receive` and `flush`.
    pub fn accept(socket: TcpStream, config: Arc<ServerConfig>) -> io::Result<Self> {
        Self::new(socket, ServerConnection::new(config).map_err(io::Error::other)?.into())
    }

    /// A worker's end, once the hub has proved itself. `InvalidData` if it could not.
    pub fn dial(address: SocketAddr, secret: &Secret, patience: Duration) -> io::Result<Self> {
        let config = secret.for_worker().map_err(io::Error::other)?;
        let mut tls =
            ClientConnection::new(config, address.ip().into()).map_err(io::Error::other)?;
        let mut socket = TcpStream::connect_timeout(&address, patience)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(patience))?;
        socket.set_write_timeout(Some(patience))?;
        tls.complete_io(&mut socket)?;
        match tls.is_handshaking() {
            true => Err(ErrorKind::TimedOut.into()),
            false => Self::new(socket, tls.into()),
        }
    }

    /// Takes in what the socket has. TLS gives no bytes before the peer has proved itself.
    pub fn receive(&mut self, scratch: &mut [u8]) -> io::Result<()> {
        let mut bytes = read_some(&self.socket, scratch)?;
        while !bytes.is_empty() {
            if self.tls.read_tls(&mut bytes)? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            let state = self.tls.process_new_packets().map_err(io::Error::other)?;
            let buffer = self.incoming.buffer();
            let start = buffer.len();
            buffer.resize(start + state.plaintext_bytes_to_read(), 0);
            self.tls.reader().read_exact(&mut buffer[start..])?;
        }
        Ok(())
    }

    /// The next message that `receive` has taken in.
    pub fn pop<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        self.incoming.pop()
    }

    /// Keeps a message for the next `flush`.
    pub fn push(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.outgoing.push(message)
    }

    /// Sends as much as the socket takes.
    pub fn flush(&mut self) -> io::Result<()> {
        loop {
            self.outgoing.write_to(self.tls.writer())?;
            if !self.tls.wants_write() {
                return Ok(());
            }
            match self.tls.write_tls(&mut self.socket) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(cause) if cause.kind() != ErrorKind::Interrupted => return Err(cause),
                _ => {}
            }
        }
    }

    /// Whether `flush` has left something to send.
    pub fn is_backed_up(&self) -> bool {
        self.tls.wants_write()
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::{net::TcpListener, thread};

    use rustls::sign::CertifiedKey;

    use super::*;

    /// What the hub makes of a worker's first message, and whether the worker trusted the hub.
    fn meet(hub: &Secret, worker: Secret) -> (io::Result<String>, io::Result<()>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let dialling = thread::spawn(move || {
            let mut channel = Channel::dial(address, &worker, Duration::from_secs(120))?;
            let _ = channel.push(&"hello").and_then(|()| channel.flush());
            Ok(channel)
        });
        let socket = listener.accept().unwrap().0;
        let mut channel = Channel::accept(socket, hub.for_hub().unwrap()).unwrap();
        channel.socket.set_nonblocking(false).unwrap();
        let mut hear = || loop {
            channel.receive(&mut [0; 4096]).and_then(|()| channel.flush())?;
            if let Some(message) = channel.pop()? {
                return Ok(message);
            }
        };
        let heard = hear();
        assert!(channel.incoming.is_empty());
        (heard, dialling.join().unwrap().map(drop))
    }

    #[test]
    fn each_side_must_hold_the_secret() {
        let dir = tempfile::tempdir().unwrap();
        let [ours, theirs] =
            ["ours", "theirs"].map(|name| Secret::create(&dir.path().join(name)).unwrap());
        let worker = |own: &Arc<CertifiedKey>, trusting: &Secret| Secret {
            own: own.clone(),
            peer: trusting.peer.clone(),
        };
        assert_eq!(meet(&ours, worker(&ours.own, &ours)).0.unwrap(), "hello");

        let (heard, trusted) = meet(&theirs, worker(&ours.own, &ours));
        assert!(heard.is_err());
        assert_eq!(trusted.unwrap_err().kind(), ErrorKind::InvalidData);

        // A worker that trusts the hub, but has another key; then one that shows the right public key too.
        let copied = Arc::new(CertifiedKey::new(ours.own.cert.clone(), theirs.own.key.clone()));
        for own in [&theirs.own, &copied] {
            let refusal = meet(&ours, worker(own, &ours)).0.unwrap_err().to_string();
            assert!(refusal.contains("invalid peer certificate"), "{refusal}");
        }
    }
}
