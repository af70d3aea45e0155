//! The local back end: a small scheduler for one machine that behaves as Slurm does.
//!
//! It has no daemon. Each host's queue is a file, and whoever changes or queries it starts what
//! now fits. A running job has a detached *shepherd*, which stops it when told to, kills what it
//! leaves behind, records its end and starts the next.

mod bell;
mod control;
mod disk;
mod dispatch;
mod inside;
mod queue;
mod ranks;
mod report;
mod request;
mod shepherd;
mod spawn;
#[cfg(test)]
mod tests;

use std::{
    io::Write,
    path::Path,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use nix::sys::signal::Signal;
use sendoff_options::BackendColumn;
use sendoff_store::{Error, ErrorKind, Result, error, files, process::host};

pub use self::inside::{Guard, allocation, lend_slot};
pub(crate) use self::request::begin as start_time;
use self::{
    disk::{Disk, Spec},
    dispatch::{PATIENCE, now, transact},
    queue::{Name, Queue, tag},
    report::History,
};
use crate::{
    Backend, Control, Launch, Queued, Receipt, Report, SchedulerId, Settings, Submitted, script,
};

/// The first word of the roles that [`main`] plays.
pub const ROLE: &str = "local";
const SHEPHERD: &str = "shepherd";
const ALARM: &str = "alarm";
const RANKS: &str = "ranks";

/// Plays the role that the words after [`ROLE`] name, and gives the exit code.
pub fn main(args: &[String]) -> i32 {
    let unknown = || {
        error::invalid(format!(
            "{args:?} is not a role of the local queue; do not start it by hand"
        ))
    };
    let detach = |dir: &str| {
        // A working directory would keep its file system from being unmounted.
        let _ = std::env::set_current_dir("/");
        Disk(dir.into())
    };
    let played = match args {
        [role, dir, name, _restarts] if role == SHEPHERD => Name::parse(name)
            .ok_or_else(unknown)
            .and_then(|name| shepherd::main(&detach(dir), name))
            .map(|()| 0),
        [role, dir] if role == ALARM => shepherd::alarm(&detach(dir)).map(|()| 0),
        [role, count, words @ ..] if role == RANKS => {
            count.parse().map_err(|_| unknown()).and_then(|count| ranks::main(count, words))
        }
        _ => Err(unknown()),
    };
    played.inspect_err(complain).unwrap_or(1)
}

/// Whether a process in this role belongs to the queue, and not to the job that happened to start it.
pub(crate) fn is_detached(role: &[String]) -> bool {
    matches!(role, [first, second, ..] if first == ROLE && (second == SHEPHERD || second == ALARM))
}

/// Writes to the job's log. `eprintln!` would panic on a full disk.
fn complain(error: &Error) {
    let _ = writeln!(std::io::stderr(), "sendoff: {error}");
}

fn host_folder() -> String {
    match host().replace('/', "_") {
        name if name.trim_matches('.').is_empty() => "_".into(),
        name => name,
    }
}

fn scheduler_id(name: Name) -> SchedulerId {
    SchedulerId { id: name.to_string(), cluster: Some(host().to_owned()) }
}

fn receipt(id: u64, array: bool) -> Receipt {
    let id = scheduler_id(Name(id, None));
    if array { Receipt::Array(id) } else { Receipt::Jobs(vec![id]) }
}

fn other_host(job: &Queued) -> Option<&str> {
    job.id.cluster.as_deref().filter(|cluster| *cluster != host())
}

/// This host's queue in a job folder.
pub struct Local {
    disk: Disk,
    seen: Mutex<Seen>,
}

/// What was last read, kept so that an unchanged queue is not parsed again.
#[derive(Default)]
struct Seen {
    text: Option<Vec<u8>>,
    queue: Queue,
    history: Option<History>,
}

impl Local {
    pub fn new(folder: &Path) -> Self {
        let folder = std::path::absolute(folder).unwrap_or_else(|_| folder.to_owned());
        Self { disk: Disk(folder.join("local").join(host_folder())), seen: Mutex::default() }
    }

    /// Reads the queue, and says whether it is whole.
    fn read(&self, seen: &mut Seen) -> Result<bool> {
        let Some(text) = self.disk.read()? else {
            *seen = Seen::default();
            return Ok(self.disk.spec_ids()?.is_empty());
        };
        if seen.text.as_ref() != Some(&text) {
            let Some(queue) = self.disk.parse(&text)? else { return Ok(false) };
            *seen = Seen { text: Some(text), queue, history: None };
        }
        Ok(true)
    }

    /// Brings `seen` up to date. It locks and writes only if there is something to do.
    fn refresh(&self, seen: &mut Seen) -> Result<()> {
        let mut is_whole = self.read(seen)?;
        if !(is_whole && dispatch::is_settled(&seen.queue, now())) && self.disk.is_ours() {
            transact(&self.disk, PATIENCE, |_| Ok(()))?;
            is_whole = self.read(seen)?;
        }
        if is_whole {
            Ok(())
        } else {
            Err(error::damaged(&self.disk.queue_path(), "it is not a queue"))
        }
    }
}

impl Backend for Local {
    fn column(&self) -> BackendColumn {
        BackendColumn::Local
    }

    fn accept_values(&self, settings: &Settings) -> Result<()> {
        if self.disk.0.to_str().is_none() {
            return Err(error::invalid(format!(
                "{} is not UTF-8; choose another folder",
                self.disk.0.display()
            )));
        }
        request::accept(settings, now())
    }

    fn max_slots(&self) -> Result<u64> {
        Ok(1 << 48)
    }

    fn render(&self, launch: &Launch) -> Result<String> {
        let ranks = launch.settings.ranks().to_string();
        let mut role =
            if launch.settings.ranks() > 1 { vec![ROLE, RANKS, &ranks] } else { Vec::new() };
        role.extend(launch.role.iter().map(String::as_str));
        let start = script::join(launch.program.argv(&role));
        Ok(format!("#!/bin/bash\n{}", script::body(launch, &format!("${}", inside::SLOT), &start)))
    }

    fn check(&self, launch: &Launch) -> Result<String> {
        let entry = request::entry(launch, now())?;
        let cpus = entry.cpus.saturating_mul(entry.ranks).min(entry.of);
        let mut words =
            format!("The job would run on {}, with {cpus} of its {} CPUs", host(), entry.of);
        let ignored = self.column().ignored(&launch.settings)?;
        if !ignored.is_empty() {
            words += &format!(", and ignore: {}", ignored.join(", "));
        }
        Ok(words)
    }

    fn submit(&self, launch: &Launch) -> Result<Submitted> {
        self.accept(&launch.settings)?;
        // Whoever starts the job has another working directory.
        let absolute =
            |path: &Path| std::path::absolute(path).map_err(|cause| error::io("find", path, cause));
        let mut spec = Spec {
            entry: request::entry(launch, now())?,
            script: absolute(&launch.script)?,
            log_dir: absolute(&launch.log_dir)?,
            program: crate::Program {
                path: absolute(&launch.program.path)?,
                ..launch.program.clone()
            },
            role: launch.role.clone(),
            env_file: absolute(&launch.env_file)?,
            cwd: absolute(&launch.cwd)?,
            umask: spawn::umask(),
        };
        files::make_dir(&self.disk.0)?;
        transact(&self.disk, PATIENCE, |queue| {
            queue.last_id += 1;
            spec.entry.id = queue.last_id;
            self.disk.write_spec(&spec)?;
            queue.entries.push(spec.entry.clone());
            Ok(Submitted::Accepted(receipt(spec.entry.id, spec.entry.array)))
        })
    }

    fn find(&self, launch: &Launch) -> Result<Option<Receipt>> {
        let mut seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        self.refresh(&mut seen)?;
        let tag = tag(&launch.script);
        let id = match seen.queue.entries.iter().find(|entry| entry.tag == tag) {
            Some(entry) => Some(entry.id),
            None => {
                self.disk.history()?.iter().rfind(|ended| ended.tag == tag).map(|ended| ended.id)
            }
        };
        Ok(id.map(|id| receipt(id, launch.slots.is_some())))
    }

    fn query(&self, jobs: &[Queued], _fresh: bool) -> Result<Vec<Report>> {
        let mut seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        self.refresh(&mut seen)?;
        let Seen { queue, history, .. } = &mut *seen;
        let (running, now) = (queue.running(), now());
        let report = |job: &Queued| {
            if other_host(job).is_some() {
                return Ok(Report::Unseen);
            }
            let Some(name) = Name::parse(&job.id.id) else { return Ok(Report::Gone) };
            let tag = tag(&job.script);
            if let Some(status) = report::queued(queue, &running, name, tag, now) {
                return Ok(Report::Known(status));
            }
            if history.is_none() {
                *history = Some(History::new(self.disk.history()?));
            }
            Ok(history
                .as_ref()
                .and_then(|history| history.status(name, tag))
                .map_or(Report::Gone, Report::Known))
        };
        jobs.iter().map(report).collect()
    }

    fn pace(&self) -> Duration {
        Duration::from_millis(250)
    }

    fn control(&self, jobs: &[Queued], control: &Control) -> Result<()> {
        if let Some((job, host)) = jobs.iter().find_map(|job| Some((job, other_host(job)?))) {
            let message = format!(
                "local job {} is in the queue of {host}; control it from that machine",
                job.id
            );
            return Err(error::new(ErrorKind::Refused, message));
        }
        match control {
            Control::Signal(signal) if Signal::try_from(*signal).is_err() => {
                return Err(error::invalid(format!(
                    "a local job cannot be sent signal {signal}; use one of 1 to 31"
                )));
            }
            Control::Update(settings) => self.column().accept(settings)?,
            _ => {}
        }
        let jobs: Vec<_> = jobs
            .iter()
            .filter_map(|job| Some((Name::parse(&job.id.id)?, tag(&job.script))))
            .collect();
        let apply = |queue: &mut Queue| {
            control::apply(queue, &jobs, control, now())
                .map(|shepherds| shepherds.iter().for_each(dispatch::wake))
        };
        if self.disk.0.exists() {
            transact(&self.disk, PATIENCE, apply)
        } else {
            apply(&mut Queue::default())
        }
    }
}
