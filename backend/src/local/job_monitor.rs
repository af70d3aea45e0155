//! The detached processes: a monitor for each running job, and an alarm while a job awaits its `begin`.

use std::{
    io::Write,
    os::unix::process::CommandExt,
    process::{Child, Stdio},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::{Duration, Instant},
};

use nix::sys::{signal::Signal, stat};
use sendoff_store::{IoContext, Process, Result, Stat, notice::log_error};

use super::{
    disk::{Disk, StartSpec},
    dispatch::{self, WAKE, transact},
    queue::{LocalId, Queue, QueueEntry, Stop},
    spawn, variables,
};
use crate::{End, Wakeup, script, tree};

/// From SIGTERM to SIGKILL.
pub(super) const KILL_WAIT: Duration = Duration::from_secs(10);
/// The supervisor enforces the time limit. This much later, the monitor does.
const OVERTIME: Duration = Duration::from_secs(5);
/// How long a job that requeued itself has to exit before it is sent SIGTERM.
const TIME_TO_EXIT: Duration = Duration::from_secs(2);
/// How long a signal waits for the other ranks and for their handlers, once there is a supervisor.
const HANDLER_WAIT: Duration = Duration::from_secs(1);
/// How often a signal that waits for a supervisor looks for one.
const SIGNAL_RETRY: Duration = Duration::from_millis(25);
/// The longest sleep, after which an alarm sees that the clock was set or the folder deleted.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);

pub fn alarm(disk: &Disk) -> Result<()> {
    let wakeup = Wakeup::install()?;
    wakeup.on(WAKE as i32)?;
    let me = Process::current();
    loop {
        let next = transact(disk, Duration::MAX, |queue| {
            let is_mine = queue.alarm.as_ref().is_some_and(|(alarm, _)| *alarm == me);
            let next = queue.next_begin(dispatch::now()).map(|(_, time)| time).filter(|_| is_mine);
            if is_mine && next.is_none() {
                queue.alarm = None;
            }
            Ok(next)
        })?;
        let Some(time) = next else { return Ok(()) };
        let left = Duration::from_millis(time.saturating_sub(dispatch::now()).max(1) as u64);
        wakeup.sleep(Vec::new(), left.min(LONGEST_SLEEP));
    }
}

pub fn main(disk: &Disk, name: LocalId) -> Result<()> {
    // The handler comes before the first look at the queue, so no control falls between them.
    let wakeup = Wakeup::install()?;
    let is_woken = wakeup.on(WAKE as i32)?;
    tree::adopt_orphans();
    let job = MonitoredJob { disk, name, me: Process::current() };
    let Some(entry) = job.take_controls(None)? else { return Ok(()) };
    let end = match entry.run.as_ref().and_then(|run| run.stop) {
        Some(_) => End::NeverStarted,
        None => run(&job, &wakeup, &is_woken, entry).unwrap_or_else(|error| {
            log_error(&error);
            End::NeverStarted
        }),
    };
    transact(disk, Duration::MAX, |queue| {
        if let Some(at) = job.position(queue) {
            queue.finish(at, end);
        }
        Ok(())
    })
}

/// The entry of the queue that this process monitors.
struct MonitoredJob<'a> {
    disk: &'a Disk,
    name: LocalId,
    me: Process,
}

impl MonitoredJob<'_> {
    fn position(&self, queue: &Queue) -> Option<usize> {
        let monitor = |at: usize| Some(&queue.entries[at].run.as_ref()?.monitor);
        queue.find(self.name).find(|at| monitor(*at) == Some(&self.me))
    }

    /// Records `stop`, and gives the entry with the signals that came since the last call.
    fn take_controls(&self, stop: Option<Stop>) -> Result<Option<QueueEntry>> {
        transact(self.disk, Duration::MAX, |queue| {
            let Some(at) = self.position(queue) else { return Ok(None) };
            let entry = &mut queue.entries[at];
            entry
                .run
                .iter_mut()
                .for_each(|run| (run.stop, run.is_starting) = (run.stop.max(stop), false));
            let before = entry.clone();
            entry.run.iter_mut().for_each(|run| run.signals.clear());
            Ok(Some(before))
        })
    }
}

fn start(disk: &Disk, spec: &StartSpec, entry: &QueueEntry) -> Result<Child> {
    if let Some(mask) = spec.umask {
        stat::umask(stat::Mode::from_bits_truncate(mask));
    }
    let log = spec.log(entry.name())?;
    script::bash()
        .arg(&spec.script)
        .env_clear()
        .envs(spawn::environment(spec)?)
        .envs(variables::of_job(disk, entry))
        .current_dir(&spec.cwd)
        .stdin(Stdio::null())
        .stdout(log.try_clone().doing("write in", &spec.log_dir)?)
        .stderr(log)
        // `kill 0` in a job must not reach the monitor.
        .process_group(0)
        .spawn()
        .doing("start bash in", &spec.cwd)
}

/// Runs the script, and returns when none of the job's processes is left.
fn run(
    job: &MonitoredJob,
    wakeup: &Wakeup,
    is_woken: &AtomicBool,
    entry: QueueEntry,
) -> Result<End> {
    let spec = job.disk.spec(entry.id)?;
    let script = start(job.disk, &spec, &entry).inspect_err(|error| {
        let _ = spec.log(entry.name()).map(|mut log| writeln!(log, "{error}"));
    })?;
    let limit = entry.limit_ms.map(|limit| Duration::from_millis(limit).saturating_add(OVERTIME));
    let mut backstop = limit.and_then(|limit| Instant::now().checked_add(limit));
    let signals = entry.run.map(|run| run.signals).unwrap_or_default();
    let mut pending =
        PendingSignals { role: &spec.role, ranks: entry.ranks as usize, signals, patience: None };
    let (mut code, mut term_at, mut kill_at) = (None, None::<Instant>, None::<Instant>);
    loop {
        let retry = (!pending.signals.is_empty()).then(|| Instant::now() + SIGNAL_RETRY);
        let next = [backstop, kill_at.or(term_at), retry].into_iter().flatten().min();
        let left = next.map(|next| next.saturating_duration_since(Instant::now()));
        wakeup.sleep(Vec::new(), left.unwrap_or(LONGEST_SLEEP));

        let now = Instant::now();
        let overdue = backstop.take_if(|time| *time <= now).map(|_| Stop::TimeLimit);
        if is_woken.swap(false, SeqCst) || overdue.is_some() {
            // A queue that cannot be read is no reason to abandon the job.
            let entry = job.take_controls(overdue).inspect_err(log_error).unwrap_or_default();
            let run = entry.and_then(|entry| entry.run);
            match run.as_ref().and_then(|run| run.stop).or(overdue) {
                Some(Stop::OwnRequeue) => term_at = term_at.or(Some(now + TIME_TO_EXIT)),
                Some(_) => term_at = Some(now),
                None => {}
            }
            pending.signals.extend(run.into_iter().flat_map(|run| run.signals));
        }
        if kill_at.is_none() && term_at.is_some_and(|time| time <= now) {
            kill_at = Some(Instant::now() + KILL_WAIT);
            // The shell may outlive the signal, and go on to start a supervisor that missed it.
            if tree::playing(&spec.role).0.len() < pending.ranks {
                pending.signals.push(Signal::SIGTERM as i32);
            }
            for pid in tree::descendants() {
                tree::send(pid, Signal::SIGCONT);
                tree::send(pid, Signal::SIGTERM);
            }
        }
        pending.deliver();

        while let Some((pid, status)) = tree::reap(false) {
            code = code.or((pid == script.id()).then(|| tree::exit_code(status)));
        }
        // Once it is being stopped, the shell may die first, while the others still have time to save.
        let are_all_gone = || !tree::has_children() || tree::descendants().is_empty();
        let is_over =
            kill_at.map_or(code.is_some(), |at| at <= now || code.is_some() && are_all_gone());
        if is_over {
            tree::kill_all();
            return Ok(End::Exited(code.unwrap_or(128 + Signal::SIGKILL as i32)));
        }
    }
}

/// Keeps signals until there are supervisors to take them.
struct PendingSignals<'a> {
    role: &'a [String],
    ranks: usize,
    signals: Vec<i32>,
    patience: Option<Instant>,
}

impl PendingSignals<'_> {
    fn deliver(&mut self) {
        if self.signals.is_empty() {
            return;
        }
        let (supervisors, everyone) = tree::playing(self.role);
        if supervisors.is_empty() {
            return;
        }
        let catches_sigterm =
            |process: &&Stat| process.caught & Stat::bit(Signal::SIGTERM as i32) != 0;
        let ready = supervisors.iter().filter(catches_sigterm).count();
        let deadline = *self.patience.get_or_insert_with(|| Instant::now() + HANDLER_WAIT);
        if ready >= self.ranks || deadline <= Instant::now() {
            for signal in self.signals.drain(..).filter_map(|signal| Signal::try_from(signal).ok())
            {
                everyone.iter().for_each(|process| tree::send(process.pid, signal));
            }
        }
    }
}
