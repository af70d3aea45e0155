//! The agent: this program on the login node, answering requests until its client has gone.

use std::{
    collections::HashMap,
    ffi::OsStr,
    fs::{File, OpenOptions},
    io::{self, BufReader, Read, Write},
    ops::Range,
    os::{
        fd::AsFd,
        unix::{
            ffi::OsStrExt,
            fs::{FileExt, OpenOptionsExt},
        },
    },
    path::Path,
    sync::{Arc, Mutex, atomic::AtomicBool, mpsc},
    thread,
    time::Duration,
};

use sendoff_backend::Control;
use sendoff_job::{Encoded, JobSpec, StoredJob, Waiting, Work};
use sendoff_store::{
    Folder,
    error::{self, Doing},
    files::{self, RUNNABLE},
    lock,
};

use super::{
    SentError,
    once::{cut_short, forget, once},
    site::{Chunk, Errand, Place},
    wire::{self, Address, Reply, Request, encode},
};
use crate::{
    Executor, Handle, JobId, Result,
    link::{Call, Link},
};

pub(crate) const ROLE: &str = "agent";
pub(super) const GREETING: &str = "sendoff-agent";
const HEARTBEAT_EVERY: Duration = Duration::from_secs(10);
/// How many results one reply gathers.
const REPLY_ITEMS: usize = 256;
const REPLY_BYTES: usize = 4 << 20;

#[derive(Default)]
struct Agent {
    /// The jobs that the client has used. Holding them keeps them tended.
    cores: Mutex<HashMap<Address, Arc<StoredJob>>>,
    waiting: Mutex<Vec<Waiting>>,
    #[cfg(feature = "pool")]
    hubs: super::relay::Hubs,
}

pub(crate) fn serve() -> Result<i32> {
    let (mut from, to) = take_streams().doing("take over", Path::new("the standard streams"))?;
    let (to, agent) = (&Mutex::new(to), &Agent::default());
    let send = |number, body: &[u8]| wire::write_frame(&*lock(to), number, body);
    // What is under way when the client goes is finished, so that a submission is not left in half.
    thread::scope(|scope| {
        let (_is_serving, has_stopped) = mpsc::channel::<()>();
        scope.spawn(move || {
            while has_stopped.recv_timeout(HEARTBEAT_EVERY) == Err(mpsc::RecvTimeoutError::Timeout)
            {
                let _ = send(wire::HEARTBEAT, &[]);
            }
        });
        while let Ok((number, body)) = wire::read_frame(&mut from) {
            let reply = move |answer: Result<Vec<u8>>| {
                let reply: Reply = answer.map(Into::into).map_err(Into::into);
                // An answer that is too large is still answered, or the caller would wait for ever.
                let body = encode(&reply).or_else(|why| encode(&Reply::Err(why.into())));
                let _ = body.map(|body| send(number, &body));
            };
            let work =
                move || reply(wire::decode(&body).and_then(|request| agent.answer(request, false)));
            if let Err(cause) = thread::Builder::new().spawn_scoped(scope, work) {
                reply(Err(error::io("start a thread on", Path::new("the login node"), cause)));
            }
        }
        // This ends the requests that wait for a hub's events.
        #[cfg(feature = "pool")]
        agent.hubs.close();
    });
    // A hub may have been starting meanwhile.
    #[cfg(feature = "pool")]
    agent.hubs.close();
    Ok(0)
}

/// Moves the connection off the standard streams, where any stray line would garble it.
fn take_streams() -> io::Result<(BufReader<File>, File)> {
    signal_hook::flag::register(signal_hook::consts::SIGHUP, Arc::new(AtomicBool::new(false)))?;
    io::stdout().flush()?;
    let from = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut to = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
    nix::unistd::dup2_stdout(io::stderr())?;
    to.write_all(format!("\n{GREETING}\n").as_bytes())?;
    Ok((BufReader::new(from), to))
}

impl Agent {
    fn core(&self, address: &Address) -> Result<Arc<StoredJob>> {
        if let Some(core) = lock(&self.cores).get(address) {
            return Ok(core.clone());
        }
        let core =
            StoredJob::open(&Folder::new(&address.folder)?, address.id).map(std::sync::Arc::new)?;
        Ok(lock(&self.cores).entry(address.clone()).or_insert(core).clone())
    }

    /// With `is_repeat`, an earlier agent died while it did this.
    fn answer(&self, request: Request, is_repeat: bool) -> Result<Vec<u8>> {
        match request {
            Request::Once { folder, token, request } => {
                once(&folder, &token, |again| self.answer(*request, again))
            }
            Request::Forget { folder, token } => {
                forget(&folder, &token);
                encode(&())
            }
            Request::Call(
                _,
                Call::Restart { .. }
                | Call::Control { control: Control::Requeue { .. } | Control::Signal(_), .. },
            ) if is_repeat => Err(cut_short()),
            Request::Call(address, call) => call.answer(&self.core(&address)?),
            Request::Outcomes(address, items, rank) => {
                encode(&outcomes(&*self.core(&address)?, items, rank))
            }
            Request::Poll(questions) => {
                let mut waiting = Vec::new();
                let answer = |(address, spans): (Address, Vec<Range<u64>>)| {
                    let core = self.core(&address)?;
                    waiting.push(core.begin_waiting());
                    Ok(core.first_unfinished(&spans)?)
                };
                let answers: Vec<Result<Vec<u64>, SentError>> =
                    questions.into_iter().map(answer).collect();
                *lock(&self.waiting) = waiting;
                encode(&answers)
            }
            Request::Errand(place, errand) => self.run(*place, errand),
        }
    }

    fn run(&self, place: Place, errand: Errand) -> Result<Vec<u8>> {
        let executor = Executor::on_login_node(&place.folder, place.backend, place.settings)?;
        let folder = Folder::new(&place.folder)?;
        match errand {
            Errand::BackendKind => encode(&executor.kind()?),
            Errand::Script(items) => encode(&executor.render(items)?),
            #[cfg(feature = "pool")]
            Errand::Hub(errand) => self.hubs.run(errand),
            Errand::Check => encode(&executor.check()?),
            Errand::Collect { age, is_dry } => encode(&executor.collect(age, is_dry)?),
            Errand::Doctor(probe) => encode(&executor.doctor(probe)),
            Errand::Open(id) => {
                encode(&StoredJob::open(&folder, id).map(std::sync::Arc::new)?.spec)
            }
            Errand::Find(text) => {
                let found = executor.find(&text)?;
                encode(&(found.target().0.spec(), found.id().index()))
            }
            Errand::Jobs(before, size) => encode(&page(&folder, before, size)?),
            Errand::Refresh(jobs) => {
                let open = |(id, item)| {
                    Some((self.core(&Address { folder: place.folder.clone(), id }).ok()?, item))
                };
                encode(&StoredJob::refresh(&jobs.into_iter().filter_map(open).collect::<Vec<_>>())?)
            }
            Errand::Prepare(key) => {
                executor.draft()?;
                match key {
                    Some(key) if folder.keyed(&key)?.is_some() => {
                        encode(&StoredJob::keyed(&folder, &key).map(std::sync::Arc::new)?.spec)
                    }
                    _ => encode(&None::<JobSpec>),
                }
            }
            Errand::Reserve => encode(&folder.reserve()?),
            Errand::Upload(id, chunks) => {
                encode(&chunks.iter().try_for_each(|chunk| store(&folder.job_dir(id), chunk))?)
            }
            Errand::Publish { id, contents, key, input, result } => {
                let core =
                    executor.draft()?.submit(Work::Uploaded(id, contents), key, input, result)?;
                lock(&self.cores)
                    .insert(Address { folder: place.folder, id: core.spec.id }, core.clone());
                encode(&core.spec)
            }
        }
    }
}

fn outcomes(core: &StoredJob, mut items: Range<u64>, rank: u32) -> Vec<Reply> {
    let (mut replies, mut total) = (Vec::new(), 0);
    while replies.len() < REPLY_ITEMS && total < REPLY_BYTES {
        let more = core.results(items.clone(), rank);
        if more.is_empty() {
            break;
        }
        items.start += more.len() as u64;
        for outcome in more {
            let bytes = outcome.and_then(|encoded| match encoded {
                Encoded::Bytes(bytes) => Ok(bytes),
                Encoded::File(mut file) => {
                    let mut bytes = Vec::new();
                    file.body.read_to_end(&mut bytes).doing("read", &file.path).map(|_| bytes)
                }
            });
            total += bytes.as_ref().map_or(0, Vec::len);
            replies.push(bytes.map(Into::into).map_err(Into::into));
        }
    }
    replies
}

type Page = (Vec<Result<JobSpec, SentError>>, Option<JobId>);

/// Jobs newest first, and unless they are the last, where the next page begins.
fn page(folder: &Folder, before: Option<JobId>, size: usize) -> Result<Page> {
    let mut specs = Vec::new();
    for ids in folder.ids("") {
        let ids = ids?;
        let Some(oldest) =
            ids.last().copied().filter(|oldest| before.is_none_or(|before| *oldest < before))
        else {
            continue;
        };
        let spec = |handle: Result<Handle>| Ok(Link::spec(handle?.target().0).clone());
        specs.extend(crate::handle::open_newest_first(folder, ids).into_iter().map(spec));
        if specs.len() >= size {
            return Ok((specs, Some(oldest)));
        }
    }
    Ok((specs, None))
}

/// Writing a chunk twice does no harm, and the job is invisible until it is published.
fn store(job_dir: &Path, chunk: &Chunk) -> Result<()> {
    let path = job_dir.join(OsStr::from_bytes(&chunk.path));
    let Some(offset) = chunk.offset else { return files::make_dir(&path) };
    // The owner may write, or a file that is read-only could not get its second chunk.
    let file = OpenOptions::new()
        .create(true)
        .truncate(false)
        .write(true)
        .mode(chunk.mode & RUNNABLE | 0o600)
        .open(&path);
    file.and_then(|file| file.write_all_at(&chunk.bytes, offset).and_then(|()| file.sync_data()))
        .doing("write", &path)
}
