//! The local queue as seen from outside a job.

use std::{path::Path, sync::Mutex, time::Duration};

use nix::sys::signal::Signal;
use sendoff_options::BackendColumn;
use sendoff_store::{IoContext, LocalQueueDir, Result, bail, error, files, lock, process::host};

use super::{
    control,
    disk::{Disk, StartSpec},
    dispatch::{self, PATIENCE, now, transact},
    queue::{LocalId, Queue, tag},
    report::{self, History},
    request,
    roles::RANKS_ROLE,
    spawn, variables,
};
use crate::{
    Backend, Control, LOCAL_ROLE, Launch, Program, Queued, Receipt, Report, SchedulerId, Settings,
    Submitted, script,
};

fn other_host(job: &Queued) -> Option<&str> {
    job.id.cluster.as_deref().filter(|cluster| *cluster != host())
}

/// This host's queue in a job folder.
pub struct Local {
    disk: Disk,
    seen: Mutex<CachedQueue>,
}

/// What was last read, kept so that an unchanged queue is not parsed again.
#[derive(Default)]
struct CachedQueue {
    text: Option<Vec<u8>>,
    queue: Queue,
    history: Option<History>,
}

impl Local {
    pub fn new(folder: &Path) -> Self {
        let folder = std::path::absolute(folder).unwrap_or_else(|_| folder.to_owned());
        Self { disk: Disk(LocalQueueDir::of_this_host(&folder)), seen: Mutex::default() }
    }

    /// Reads the queue, and says whether it is whole.
    fn read(&self, seen: &mut CachedQueue) -> Result<bool> {
        let Some(text) = self.disk.read()? else {
            *seen = CachedQueue::default();
            return Ok(self.disk.0.job_ids()?.is_empty());
        };
        if seen.text.as_ref() != Some(&text) {
            let Some(queue) = self.disk.parse(&text)? else { return Ok(false) };
            *seen = CachedQueue { text: Some(text), queue, history: None };
        }
        Ok(true)
    }

    /// Brings `seen` up to date. It locks and writes only if there is something to do.
    fn refresh(&self, seen: &mut CachedQueue) -> Result<()> {
        let mut is_whole = self.read(seen)?;
        if !(is_whole && dispatch::is_settled(&seen.queue, now())) && self.disk.is_ours() {
            transact(&self.disk, PATIENCE, |_| Ok(()))?;
            is_whole = self.read(seen)?;
        }
        let damaged = || error::damaged(&self.disk.0.queue(), "it is not a queue");
        is_whole.then_some(()).ok_or_else(damaged)
    }
}

impl Backend for Local {
    fn column(&self) -> BackendColumn {
        BackendColumn::Local
    }

    fn accept_values(&self, settings: &Settings) -> Result<()> {
        if self.disk.path().to_str().is_none() {
            let path = self.disk.path().display();
            bail!("{path} is not UTF-8; choose another folder");
        }
        request::accept(settings, now())
    }

    fn max_slots(&self) -> Result<u64> {
        Ok(1 << 48)
    }

    fn render(&self, launch: &Launch) -> Result<String> {
        let start = match launch.settings.ranks() {
            ..=1 => script::start(launch, &[]),
            ranks => script::start(launch, &[LOCAL_ROLE, RANKS_ROLE, &ranks.to_string()]),
        };
        let slot = format!("${}", variables::SLOT);
        Ok(format!(
            "#!/bin/bash\n{}",
            script::body(launch, &slot, &start, script::BatchSignals::Dropped)
        ))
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
        let absolute = |path: &Path| std::path::absolute(path).doing("find", path);
        let mut spec = StartSpec {
            entry: request::entry(launch, now())?,
            script: absolute(&launch.script)?,
            log_dir: absolute(&launch.log_dir)?,
            program: Program { path: absolute(&launch.program.path)?, ..launch.program.clone() },
            role: launch.role.clone(),
            env_file: absolute(&launch.env_file)?,
            cwd: absolute(&launch.cwd)?,
            umask: spawn::umask(),
        };
        files::make_dir(self.disk.path())?;
        transact(&self.disk, PATIENCE, |queue| {
            queue.last_id += 1;
            spec.entry.id = queue.last_id;
            self.disk.write_spec(&spec)?;
            queue.entries.push(spec.entry.clone());
            Ok(Submitted::Accepted(launch.receipt(LocalId(spec.entry.id, None).scheduler_id())))
        })
    }

    fn find(&self, launch: &Launch) -> Result<Option<Receipt>> {
        let mut seen = lock(&self.seen);
        self.refresh(&mut seen)?;
        let tag = tag(&launch.script);
        let id = match seen.queue.entries.iter().find(|entry| entry.tag == tag) {
            Some(entry) => Some(entry.id),
            None => self.disk.history()?.iter().rfind(|it| it.tag == tag).map(|ended| ended.id),
        };
        Ok(id.map(|id| launch.receipt(LocalId(id, None).scheduler_id())))
    }

    fn query(&self, jobs: &[Queued], _fresh: bool) -> Result<Vec<Report>> {
        let mut seen = lock(&self.seen);
        self.refresh(&mut seen)?;
        let CachedQueue { queue, history, .. } = &mut *seen;
        let (running, now) = (queue.running(), now());
        let report = |job: &Queued| {
            if other_host(job).is_some() {
                return Ok(Report::Unseen);
            }
            let Some(name) = LocalId::parse(&job.id.id) else { return Ok(Report::Gone) };
            let tag = tag(&job.script);
            if let Some(status) = report::queued(queue, &running, name, tag, now) {
                return Ok(Report::Known(status));
            }
            let history = match history {
                Some(history) => history,
                None => history.insert(History::new(self.disk.history()?)),
            };
            Ok(history.status(name, tag).map_or(Report::Gone, Report::Known))
        };
        jobs.iter().map(report).collect()
    }

    fn element_id(&self, array: &SchedulerId, slot: u64) -> Option<SchedulerId> {
        let id = LocalId(LocalId::parse(&array.id)?.0, Some(slot)).to_string();
        Some(SchedulerId { id, ..array.clone() })
    }

    fn can_unblock(&self) -> bool {
        true
    }

    fn pace(&self) -> Duration {
        Duration::from_millis(250)
    }

    fn control(&self, jobs: &[Queued], control: &Control) -> Result<()> {
        if let Some((id, host)) = jobs.iter().find_map(|job| Some((&job.id, other_host(job)?))) {
            let cure = "control it from that machine";
            bail!(Refused, "local job {id} is in the queue of {host}; {cure}");
        }
        match control {
            Control::Signal(signal) if Signal::try_from(*signal).is_err() => {
                bail!("a local job cannot be sent signal {signal}; use one of 1 to 31");
            }
            Control::Update(settings) => self.column().accept(settings)?,
            _ => {}
        }
        let named = |job: &Queued| Some((LocalId::parse(&job.id.id)?, tag(&job.script)));
        let jobs: Vec<_> = jobs.iter().filter_map(named).collect();
        let apply = |queue: &mut Queue| {
            control::apply(queue, &jobs, control, now())
                .map(|monitors| monitors.iter().for_each(dispatch::wake))
        };
        match files::exists(self.disk.path())? {
            true => transact(&self.disk, PATIENCE, apply),
            false => apply(&mut Queue::default()),
        }
    }
}
