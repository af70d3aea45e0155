//! The process that runs a worker's calls. Its standard input starts as a socket to the worker.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    fs::File,
    io::{self, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use nix::{
    sys::{prctl, signal::Signal},
    unistd::dup2_stdin,
};
use sendoff_backend::Settings;
use sendoff_job::StoredJob;
use sendoff_store::{
    Cause, Failure, Folder, JobId, Result,
    error::{self, Doing},
    files,
    journal::Ending,
    lock,
    sealed::Label,
    unit::{Attempt, Stream},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    channel::SCRATCH_BYTES,
    frames::{Frames, MAX_VALUE_BYTES, read_some},
    wire::{Blob, CallOutcome, CallSpec, ToWorker},
};
use crate::{
    Context,
    address::Code,
    child::{panics, print_to, work::ending_of},
    context::{Rank, Shared},
    task::{Body, Delivery},
    wait_for,
};

/// Calls that have waited this long behind others go back to the hub, which may have a free CPU.
const HAND_BACK_AFTER: Duration = Duration::from_millis(20);
/// A scheduler signals a job's processes one by one, so a call or its subprocess may die first.
pub(super) const SIGNAL_LAG: Duration = Duration::from_millis(100);

/// The worker's first message, as JSON.
#[derive(Serialize, Deserialize)]
pub(super) struct Brief {
    pub folder: PathBuf,
    pub job: JobId,
    pub settings: Settings,
    pub attempt: Attempt,
    pub calls_dir: PathBuf,
    pub time_left: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Word {
    Ended(CallOutcome, u64),
    /// So many calls at the end of the batch will not start.
    Returned(usize),
    /// If the process now aborts, this is why.
    Panicked(Failure),
}

/// What the process's threads share.
struct Desk {
    socket: UnixStream,
    outgoing: Frames,
    waiting: VecDeque<CallSpec>,
    batch_began: Instant,
}

impl Desk {
    /// Each word is sent at once, so that a crash loses no result and blames the right call.
    fn say(&mut self, word: &Word) {
        let _ = self.outgoing.push(word).and_then(|()| self.outgoing.write_to(&self.socket));
    }

    fn hand_back(&mut self) {
        if let count @ 1.. = std::mem::take(&mut self.waiting).len() {
            self.say(&Word::Returned(count));
        }
    }
}

struct Inbox {
    socket: UnixStream,
    frames: Frames,
    scratch: Vec<u8>,
}

impl Inbox {
    fn next<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        loop {
            if let Some(message) = self.frames.pop()? {
                return Ok(message);
            }
            self.frames.buffer().extend(read_some(&self.socket, &mut self.scratch)?);
        }
    }
}

fn connect() -> io::Result<(Inbox, Desk, Brief)> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    dup2_stdin(File::open("/dev/null")?)?;
    let desk = Desk {
        socket: socket.try_clone()?,
        outgoing: Frames::default(),
        waiting: VecDeque::new(),
        batch_began: Instant::now(),
    };
    let mut inbox = Inbox { socket, frames: Frames::default(), scratch: vec![0; SCRATCH_BYTES] };
    let brief = serde_json::from_str(&inbox.next::<String>()?)?;
    Ok((inbox, desk, brief))
}

pub(crate) fn main() -> Result<i32> {
    let fail = |cause| error::io("set up", Path::new("a call's process"), cause);
    let (mut inbox, desk, brief) = connect().map_err(fail)?;
    let desk = Arc::new(Mutex::new(desk));
    let job = Arc::new(StoredJob::open(&Folder::new(&brief.folder)?, brief.job)?);
    let unit = job.unit(0);
    print_to(&files::append(&unit.log(Stream::Stdout, 0))?, None).doing("print to", unit.dir())?;

    let label = Label { codec: job.spec.input.codec, type_name: "value".into() };
    let rank = Rank { local_size: 1, ..Rank::default() };
    let shared = Shared::new(job, brief.settings, 0, (brief.attempt, rank), |_| ());
    shared.set_time_left(brief.time_left);
    for flag in [&shared.stopping, &shared.attention] {
        signal_hook::flag::register(Signal::SIGTERM as i32, flag.clone()).map_err(fail)?;
    }
    let (reporter, watched) = (desk.clone(), desk.clone());
    panics::watch(move |panic| lock(&reporter).say(&Word::Panicked(panic.clone())));
    let timer = thread::Builder::new().name("sendoff-batches".into());
    let timer = timer.spawn(move || hand_back_slow_batches(&watched)).map_err(fail)?;

    let mut context = Context::new(shared, 0);
    context.calls_dir = Some(brief.calls_dir);
    let mut runner = Runner { context, label, tasks: HashMap::new(), bodies: HashMap::new() };
    while let Ok(order) = inbox.next() {
        match order {
            ToWorker::Define(map, task) => drop(runner.tasks.insert(map, task)),
            ToWorker::Forget(map) => drop((runner.tasks.remove(&map), runner.bodies.remove(&map))),
            ToWorker::Run { calls, .. } => runner.run_batch(calls.into(), &desk, timer.thread()),
            _ => {}
        }
    }
    Ok(0)
}

fn hand_back_slow_batches(desk: &Mutex<Desk>) {
    loop {
        let mut desk = lock(desk);
        match HAND_BACK_AFTER.checked_sub(desk.batch_began.elapsed()) {
            Some(left) => {
                drop(desk);
                thread::sleep(left);
            }
            None => {
                desk.hand_back();
                drop(desk);
                thread::park();
            }
        }
    }
}

struct Runner {
    context: Context,
    label: Label,
    /// Maps whose captures have not been decoded, and those whose have.
    tasks: HashMap<u64, Blob>,
    bodies: HashMap<u64, Body>,
}

impl Runner {
    fn run_batch(
        &mut self,
        mut calls: VecDeque<CallSpec>,
        desk: &Mutex<Desk>,
        timer: &thread::Thread,
    ) {
        let mut next = calls.pop_front();
        if !calls.is_empty() {
            let mut desk = lock(desk);
            (desk.waiting, desk.batch_began) = (calls, Instant::now());
            timer.unpark();
        }
        while let Some(call) = next {
            let began = Instant::now();
            let outcome = self.run(&call, began);
            let _ = io::stdout().flush();
            let mut desk = lock(desk);
            if matches!(outcome, CallOutcome::Interrupted(_)) {
                desk.hand_back();
            }
            desk.say(&Word::Ended(outcome, began.elapsed().as_micros() as u64));
            next = desk.waiting.pop_front();
        }
    }

    fn run(&mut self, call: &CallSpec, began: Instant) -> CallOutcome {
        if self.context.interrupted() {
            return CallOutcome::Interrupted(Cause::Signal);
        }
        (self.context.index, self.context.attempt) = (call.id, call.attempt);
        let mut value = Vec::new();
        let ending = panics::catch(|| self.enter(call, Delivery::Buffer(&mut value)))
            .and_then(|ran| ran.map_err(|why| Failure::Launch { message: why.to_string() }))
            .unwrap_or_else(Ending::Failed);
        // Waiting for the signal would slow down a run of quick failures a thousandfold.
        let lag = || if began.elapsed() > SIGNAL_LAG { SIGNAL_LAG } else { Duration::ZERO };
        let failure = match ending {
            Ending::Completed if value.len() <= MAX_VALUE_BYTES => {
                return CallOutcome::Value(value.into());
            }
            Ending::Completed => Failure::Task {
                chain: vec![format!(
                    "its result is over the pool's limit of {} MiB; return a file's path instead",
                    MAX_VALUE_BYTES >> 20
                )],
            },
            _ if wait_for(lag(), || self.context.interrupted()) => {
                return CallOutcome::Interrupted(Cause::Signal);
            }
            Ending::Interrupted(cause) => return CallOutcome::Interrupted(cause),
            Ending::Failed(failure) => failure,
        };
        CallOutcome::Failed(failure.into(), String::new())
    }

    fn enter(&mut self, call: &CallSpec, delivery: Delivery) -> Result<Ending> {
        let load = |mut task: &[u8]| Code::read(&mut task)?.enter(&self.label, &mut task);
        let Some(map) = call.map else {
            return Ok(ending_of(load(&call.bytes)?(&self.context, &[], delivery)));
        };
        let body = match self.bodies.entry(map) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let missing = || error::invalid("the map's task did not reach the worker");
                let body = load(self.tasks.get(&map).ok_or_else(missing)?)?;
                self.tasks.remove(&map);
                new.insert(body)
            }
        };
        Ok(ending_of(body(&self.context, &call.bytes, delivery)))
    }
}
