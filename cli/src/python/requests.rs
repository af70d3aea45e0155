//! What the package can ask. Each request has a connection of its own, which ends with the answer.

use std::{
    collections::BTreeMap,
    io::{self, BufReader, BufWriter},
    os::unix::net::UnixStream,
    path::PathBuf,
    sync::{Mutex, PoisonError, mpsc},
    time::Duration,
};

use anyhow::{Result, bail};
use sendoff::{
    __private::captured, Array, Executor, Handle, Job, JobId, Options, Stream, Value, WaitSet,
};
use serde::Deserialize;
use serde_json::{json, to_value};

use super::{
    frames::{self, Frame, tag},
    submission::Submission,
    value::{Exception, Object},
};
use crate::{Session, flags::OptionFlags};

/// A job that is added to the wait may be noticed this much later.
const TAKE_NEW_EVERY: Duration = Duration::from_millis(50);
const HANDLES_KEPT: usize = 1024;

type Writer = BufWriter<UnixStream>;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Checks the options, and gives the [`Place`].
    Open(Session, Vec<OptionFlags>),
    Submit(Box<Submission>),
    Find(Place, String),
    Jobs(Place, usize),
    Job(Place, JobId, OfJob),
    /// Takes a token, a place and an id in each further frame, and gives each token once its job has finished.
    Watch,
}

/// Where jobs are, whatever the directory and the profile are by now.
#[derive(Clone, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place(PathBuf, Option<String>);

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OfJob {
    State,
    Info,
    Events,
    /// What a cache compares, and the folder as the nodes know it.
    Identity,
    Cancel,
    Hold,
    Release,
    Requeue(bool),
    Prune,
    Signal(String),
    Update(OptionFlags),
    Restart(OptionFlags),
    RestartFailed(OptionFlags),
    RestartDependents,
    States,
    Inputs,
    FirstInputs(usize),
    Wait,
    /// All states, and then the index and the outcome of each item that has one by them.
    Finished,
    Metrics,
    Log(bool, u32),
    Result,
    ResultsOfRanks,
    Results,
    AsCompleted,
}

impl Place {
    fn executor(&self) -> sendoff::Result<Executor> {
        Ok(Executor::auto(&self.0)?.with(self.1.iter().fold(Options::new(), Options::login)))
    }

    /// The items of an array share its handle, so that waiting for many costs as much as for one.
    fn handle(&self, id: JobId) -> Result<Handle> {
        static HANDLES: Mutex<BTreeMap<(Place, JobId), Handle>> = Mutex::new(BTreeMap::new());
        let (handles, key) =
            (|| HANDLES.lock().unwrap_or_else(PoisonError::into_inner), (self.clone(), id.whole()));
        let known = handles().get(&key).cloned();
        let whole = known.map_or_else(|| self.executor()?.find(&key.1.to_string()), Ok)?;
        let mut handles = handles();
        if handles.insert(key, whole.clone()).is_none() && handles.len() > HANDLES_KEPT {
            handles.pop_first();
        }
        match (&whole, id.index()) {
            (_, None) => Ok(whole),
            (Handle::Array(array), Some(index)) if (index as usize) < array.len() => {
                Ok(array.get(index as usize).map_or(whole.clone(), Handle::Job))
            }
            _ => bail!("there is no item {id}"),
        }
    }
}

fn describe(job: &Handle) -> Value {
    json!([job.id(), if let Handle::Array(array) = job { Some(array.len()) } else { None }])
}

pub fn send_error(to: &mut Writer, error: anyhow::Error) -> io::Result<()> {
    let own = error.downcast_ref::<sendoff::Error>();
    let exception = own.and_then(sendoff::Error::downcast::<Exception>);
    let about = json!({
        "message": error.to_string(),
        "kind": own.map(sendoff::Error::kind),
        "failure": own.and_then(sendoff::Error::failure),
        "traceback": exception.as_ref().map(|it| &it.traceback),
    });
    frames::write(to, tag::ERROR, &about, exception.as_ref().map_or(&[], Exception::pickle))
}

fn send_outcome(to: &mut Writer, outcome: sendoff::Result<Object>) -> io::Result<()> {
    match outcome {
        Ok(object) => object.send(to),
        Err(error) => send_error(to, error.into()),
    }
}

fn send_item(
    to: &mut Writer,
    (index, outcome): (usize, sendoff::Result<Object>),
) -> io::Result<()> {
    frames::write(to, tag::INDEX, &index, &[]).and_then(|()| send_outcome(to, outcome))
}

fn send_finished(array: &Array<Object>, to: &mut Writer) -> Result<()> {
    let states = array.states()?;
    frames::write(to, tag::PLAIN, &states, &[])?;
    let mut left = states.iter().filter(|state| state.is_finished()).count();
    let mut completions = array.as_completed();
    while left > 0
        && let Some(item) = completions.next()
    {
        if states.get(item.0).is_some_and(|state| state.is_finished()) {
            left -= 1;
            send_item(to, item)?;
        }
    }
    Ok(())
}

impl Request {
    /// Sends the values of the answer. The caller sends its end, or the error.
    pub fn answer(self, from: BufReader<UnixStream>, to: &mut Writer) -> Result<()> {
        let value = match self {
            Self::Open(session, options) => {
                let executor = session.executor()?;
                let _checked = OptionFlags::resolve_all(&options, &executor)?;
                let login = to_value(executor.options())?["login"].take();
                json!([
                    if login.is_null() {
                        to_value(executor.folder())?
                    } else {
                        to_value(session.folder()?)?
                    },
                    login
                ])
            }
            Self::Submit(submission) => describe(&submission.submit(from)?),
            Self::Find(place, name) => describe(&place.executor()?.find(&name)?),
            Self::Jobs(place, most) => {
                let jobs = place.executor()?.jobs().take(most);
                jobs.map(|job| Ok(describe(&job?))).collect::<Result<_>>()?
            }
            Self::Job(place, id, request) => return request.answer(&place, &place.handle(id)?, to),
            Self::Watch => return watch(from, to),
        };
        Ok(Object::Plain(value).send(to)?)
    }
}

impl OfJob {
    fn answer(self, place: &Place, handle: &Handle, to: &mut Writer) -> Result<()> {
        let resolve = |options: OptionFlags| anyhow::Ok(options.resolve(&place.executor()?)?);
        let job = || -> sendoff::Result<Job<Object>> { place.executor()?.attach(handle.id()) };
        let array =
            || -> sendoff::Result<Array<Object>> { place.executor()?.attach_array(handle.id()) };
        let value = match (self, handle) {
            (Self::State, _) => to_value(handle.state()?),
            (Self::Info, _) => to_value(handle.info()?),
            (Self::Events, _) => to_value(handle.events()?),
            (Self::Identity, Handle::Job(job)) => to_value((captured::fingerprint(job)?, job)),
            (Self::Identity, Handle::Array(array)) => {
                to_value((captured::fingerprint(array)?, array))
            }
            (Self::Cancel, _) => handle.cancel().map(to_value)?,
            (Self::Hold, _) => handle.hold().map(to_value)?,
            (Self::Release, _) => handle.release().map(to_value)?,
            (Self::Requeue(false), _) => handle.requeue().map(to_value)?,
            (Self::Requeue(true), _) => handle.requeue_held().map(to_value)?,
            (Self::Prune, _) => handle.prune().map(to_value)?,
            (Self::Signal(name), _) => handle.signal(name.parse()?).map(to_value)?,
            (Self::Update(options), _) => handle.update(resolve(options)?).map(to_value)?,
            (Self::Restart(options), _) => handle.restart_with(resolve(options)?).map(to_value)?,
            (Self::RestartDependents, _) => to_value(handle.restart_dependents()?),
            (Self::RestartFailed(options), Handle::Array(array)) => {
                to_value(array.restart_failed(resolve(options)?)?)
            }
            (Self::States, Handle::Array(array)) => to_value(array.states()?),
            (Self::Inputs, Handle::Array(array)) => {
                to_value(array.inputs().collect::<Result<Vec<_>, _>>()?)
            }
            (Self::FirstInputs(most), Handle::Array(array)) => {
                to_value(array.inputs().take(most).collect::<Result<Vec<_>, _>>()?)
            }
            (Self::Wait, _) => to_value(handle.wait()?),
            (Self::Finished, _) => return send_finished(&array()?, to),
            (Self::Metrics, Handle::Job(job)) => to_value(job.metrics()?),
            (Self::Log(is_errors, rank), Handle::Job(job)) => {
                let (stream, mut log) =
                    (if is_errors { Stream::Stderr } else { Stream::Stdout }, Vec::<u8>::new());
                while let more @ [_, ..] = &job.read_log(stream, rank, log.len() as u64)?[..] {
                    log.extend(more);
                }
                to_value(String::from_utf8_lossy(&log))
            }
            (Self::Result, _) => return Ok(job()?.result()?.send(to)?),
            (Self::ResultsOfRanks, _) => {
                return Ok(job()?.results()?.iter().try_for_each(|it| it.send(to))?);
            }
            (Self::Results, _) => {
                return Ok(array()?.results().try_for_each(|it| send_outcome(to, it))?);
            }
            (Self::AsCompleted, _) => {
                return Ok(array()?.as_completed().try_for_each(|it| send_item(to, it))?);
            }
            _ => bail!("that cannot be asked of job {}", handle.id()),
        };
        Ok(Object::Plain(value?).send(to)?)
    }
}

/// Each token comes back with the job's state, or else with why it cannot be waited for.
fn watch(mut from: BufReader<UnixStream>, to: &mut Writer) -> Result<()> {
    let (found, new) = mpsc::channel();
    std::thread::Builder::new().spawn(move || {
        while let Ok((token, place, id)) =
            Frame::read(&mut from).and_then(|it| it.parse::<(u64, Place, JobId)>())
        {
            // A login node may be slow to answer, and the other jobs do not wait for it.
            let _ = found.send((token, place.handle(id)));
        }
    })?;
    let (mut set, mut tokens) = (WaitSet::new(), BTreeMap::<JobId, Vec<u64>>::new());
    let mut tell = |token: u64, state: Result<sendoff::State, String>| {
        frames::write(to, tag::PLAIN, &(token, state), &[])
    };
    loop {
        let patience = if tokens.is_empty() { Duration::MAX } else { Duration::ZERO };
        match new.recv_timeout(patience) {
            Ok((token, Ok(job))) => {
                tokens.entry(job.id()).or_default().push(token);
                set.insert(job);
            }
            Ok((token, Err(error))) => tell(token, Err(error.to_string()))?,
            Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(()),
            Err(mpsc::RecvTimeoutError::Timeout) => {
                // A job is in the set once for each of its tokens, and the oldest comes out first.
                if let Some((job, state)) = set.next_timeout(TAKE_NEW_EVERY)
                    && let Some(mut waiting) = tokens.remove(&job.id())
                {
                    tell(waiting.remove(0), state.map_err(|error| error.to_string()))?;
                    tokens.extend((!waiting.is_empty()).then(|| (job.id(), waiting)));
                }
            }
        }
    }
}
