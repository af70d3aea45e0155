//! The agent: this program on the login node, answering requests until its client has gone.

use std::{
    fs::File,
    io::{self, BufReader, Write},
    os::fd::AsFd,
    path::Path,
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Duration,
};

use sendoff_job::threads::contain;
use sendoff_store::{Folder, IoContext, Result, err, lock, requests};

#[cfg(feature = "pool")]
use crate::ssh::relay;
use crate::{
    executor_ref, job_ref,
    ssh::{
        forward::Operation,
        open_jobs,
        wire::{self, AgentReply, AgentRequest, Repeat},
    },
    wait,
};

const HEARTBEAT_EVERY: Duration = Duration::from_secs(10);

const TABLES: &[&[Operation]] = &[
    job_ref::OPERATIONS,
    job_ref::REFRESH_OPERATIONS,
    executor_ref::OPERATIONS,
    wait::OPERATIONS,
    #[cfg(feature = "pool")]
    relay::OPERATIONS,
];

/// Each request gets a thread. The client limits how many it sends at once; see `RequestClass`.
pub(crate) fn serve(_: &[String]) -> Result<i32> {
    let (mut from, to) = take_streams().doing("take over", Path::new("the standard streams"))?;
    let to = &Mutex::new(to);
    let send = |number, body: &[u8]| drop(wire::write_frame(&*lock(to), number, body));
    // What is under way when the client goes is finished, so that a submission is not left in half.
    thread::scope(|scope| {
        let (_is_serving, has_stopped) = mpsc::channel::<()>();
        scope.spawn(move || {
            while has_stopped.recv_timeout(HEARTBEAT_EVERY) == Err(mpsc::RecvTimeoutError::Timeout)
            {
                send(wire::HEARTBEAT, &[]);
            }
        });
        while let Ok((number, body)) = wire::read_frame(&mut from) {
            let work = move || send(number, &answer(&body).unwrap_or_else(|why| reply(Err(why))));
            let thread = thread::Builder::new().stack_size(wire::REQUEST_STACK_BYTES);
            let started = thread.spawn_scoped(scope, work);
            if let Err(error) = started.doing("start a thread on", Path::new("the login node")) {
                send(number, &reply(Err(error)));
            }
        }
        // This ends the requests that wait for a hub's events.
        #[cfg(feature = "pool")]
        relay::close_hubs();
    });
    // A hub may have been starting meanwhile.
    #[cfg(feature = "pool")]
    relay::close_hubs();
    Ok(0)
}

/// Moves the connection off the standard streams, where any stray line would garble it.
fn take_streams() -> io::Result<(BufReader<File>, File)> {
    signal_hook::flag::register(signal_hook::consts::SIGHUP, Arc::default())?;
    io::stdout().flush()?;
    let from = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut to = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    nix::unistd::dup2_stdin(File::options().read(true).open("/dev/null")?)?;
    nix::unistd::dup2_stdout(io::stderr())?;
    to.write_all(format!("\n{}\n", wire::GREETING).as_bytes())?;
    Ok((BufReader::new(from), to))
}

/// Encodes a reply. One that is too large becomes an error, or the client would wait for ever.
fn reply(answer: Result<Vec<u8>>) -> Vec<u8> {
    let answer: AgentReply = answer.map(Into::into).map_err(Into::into);
    wire::encode(&answer).unwrap_or_else(|why| reply(Err(why)))
}

/// Does what the request asks, and returns the encoded reply.
fn answer(request: &[u8]) -> Result<Vec<u8>> {
    match wire::decode(request)? {
        AgentRequest::Run { operation, arguments, once, released } => {
            released.into_iter().for_each(open_jobs::release);
            let found = TABLES.iter().copied().flatten().find(|(name, _)| *name == operation);
            let (_, run) = found.ok_or_else(|| wire::garbled(format!("{operation} is unknown")))?;
            let run = || reply(contain(|| run(&arguments)).flatten());
            let Some(((folder, token), repeat)) = once else { return Ok(run()) };
            requests::once(&Folder::new(&folder)?, &token, |was_cut_short| {
                if was_cut_short && repeat == Repeat::Refuse { reply(cut_short()) } else { run() }
            })
        }
        AgentRequest::Forget((folder, token)) => {
            requests::forget(&Folder::new(&folder)?, &token);
            Ok(reply(Ok(Vec::new())))
        }
    }
}

fn cut_short() -> Result<Vec<u8>> {
    let cure = "see the job's state, and repeat it if need be";
    Err(err!(
        Unreachable,
        "the agent on the login node was killed in the middle of this request; {cure}"
    ))
}
