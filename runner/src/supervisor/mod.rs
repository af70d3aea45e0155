//! The supervisor: one per rank, between the scheduler and the task.
//!
//! It starts the task's processes, hears signals, asks the scheduler what they mean, records how the
//! attempt ended and, as rank 0, commits the outcome or has the job queued again.

pub(crate) mod admission;
mod claims;
mod clock;
mod conclusion;
mod hooks;
pub(crate) mod memory;
mod policy;
pub(crate) mod process;
pub(crate) mod signals;
mod solo;
mod worker;

use std::{
    io::Write,
    path::Path,
    time::{Duration, Instant},
};

use admission::{Admission, Candidate};
use clock::{Clock, Hour};
use policy::{News, Policy};
use process::TaskProcess;
use sendoff_backend::{Allocation, AllocationState, tree};
use sendoff_job::{StoredJob, UnitView};
use sendoff_store::{
    Cause, Failure, Folder, Result,
    error::{self, Doing},
    files,
    journal::{Ending, Entry, JournalWriter},
    unit::{RequeueRequest, StopMarker, Stream, Unit},
};
use signals::Signals;

use crate::{
    child::wire::{Brief, Note, Order},
    context::Rank,
    role::{log_line, say},
};

/// How often the clock is read.
const TICK: Duration = Duration::from_millis(100);
/// How often the folder is read for a cancel or for another rank's end, and memory is measured.
const LOOK_EVERY: Duration = Duration::from_millis(500);

pub(crate) fn main(args: &[String]) -> Result<i32> {
    let mut signals = Signals::install().doing("handle signals in", Path::new("the supervisor"))?;
    let started = Instant::now();
    tree::adopt_orphans();
    let [folder, id, batch, first, script] = args else {
        return Err(error::invalid(format!("a supervisor cannot be started with {args:?}")));
    };
    let job = StoredJob::open(&Folder::new(Path::new(folder))?, id.parse()?)?;
    let allocation = job.spec.backend.allocation(&job.log_dir())?;
    signals.suit(&*allocation).doing("handle signals in", Path::new("the supervisor"))?;
    let rank_info = allocation.rank_info().clone();
    // The scheduler made it, with the submitter's umask.
    files::protect(&job.scheduler_log(&rank_info.id.id));
    let position = first.parse::<u64>().ok().and_then(|first| first.checked_add(rank_info.slot));
    let units = &job.batch(batch)?.units;
    let index = position.and_then(|position| units.get(position));
    let index = index.ok_or_else(|| {
        error::invalid(format!("job {id} has no slot {} after {first}", rank_info.slot))
    })?;

    let attempt = match (Candidate { job: &job, index, batch, script, rank_info: &rank_info })
        .admit(&signals)?
    {
        Admission::Run(attempt) => *attempt,
        Admission::Leave(code) => return Ok(code),
    };
    let view = job.read_unit(index)?;
    let settings = job.settings(&view)?;
    let rank = Rank {
        rank: rank_info.rank,
        local_rank: rank_info.local_rank,
        local_size: rank_info.local_size,
        node_rank: rank_info.node_rank,
    };
    let supervisor = Supervisor {
        journal: JournalWriter::open(&view.unit.journal(attempt.number, rank_info.rank))?,
        policy: Policy::new(
            settings.is_resumable() || view.listing.is_resumable(),
            job.is_packed(),
        ),
        clock: Clock::new(started, &settings),
        brief: Brief {
            folder: folder.into(),
            job: job.spec.id,
            unit: index,
            settings,
            attempt,
            rank,
        },
        unit: view.unit,
        job: &job,
        allocation,
        signals,
        processes: Vec::new(),
        hooks: Default::default(),
        looked: None,
        told: Told::default(),
        forced: None,
        is_requeued: false,
    };
    supervisor.run()
}

/// What the task's processes and the journal have been told.
#[derive(Default)]
struct Told {
    stop: bool,
    cut_short: bool,
    cause: Option<Cause>,
    undecided: bool,
    limit: bool,
}

struct Supervisor<'a> {
    job: &'a StoredJob,
    unit: Unit,
    brief: Brief,
    allocation: Box<dyn Allocation>,
    signals: Signals,
    journal: JournalWriter,
    policy: Policy,
    clock: Clock,
    /// One for a job; for a worker, one per slot.
    processes: Vec<TaskProcess>,
    hooks: hooks::Hooks,
    looked: Option<Instant>,
    told: Told,
    /// Why the supervisor killed the processes, if not for an interruption.
    forced: Option<Failure>,
    is_requeued: bool,
}

impl Supervisor<'_> {
    fn run(mut self) -> Result<i32> {
        // A cancel that did not see the attempt begin is seen here, before the task starts.
        self.step(Duration::ZERO);
        let stopped = self.policy.cause().map(Ending::Interrupted);
        let ran = match (stopped.or_else(|| self.run_prologs().err()), self.job.is_packed()) {
            (Some(ending), _) => Ok(ending),
            (None, true) => worker::run(&mut self),
            (None, false) => solo::run(&mut self),
        };
        tree::kill_all();
        self.processes.clear();
        let own = ran
            .unwrap_or_else(|error| Ending::Failed(Failure::Launch { message: error.to_string() }));
        self.conclude(own)
    }

    fn is_leader(&self) -> bool {
        self.brief.rank.rank == 0
    }

    fn look(&self) -> Result<UnitView> {
        self.job.read_unit(self.brief.unit)
    }

    /// A node that has lost touch with its scheduler runs on, while the job starts again elsewhere.
    fn is_superseded(&self, view: &UnitView) -> bool {
        view.attempts() > self.brief.attempt.number
    }

    /// A full disk must not stop the supervisor from saving or requeueing the job.
    fn note(&self, entry: Entry) {
        complain(self.journal.write(entry));
    }

    fn start_process(&self) -> Result<TaskProcess> {
        let process = TaskProcess::start(self.job, &self.brief, &self.hooks.variables)?;
        if self.told.limit || self.brief.settings.timeout.is_some() {
            process.order(Order::TimeLeft(self.clock.left(Instant::now())));
        }
        Ok(process)
    }

    fn order(&self, order: Order) {
        self.processes.iter().for_each(|process| process.order(order));
    }

    fn tell_to_stop(&mut self) {
        if !std::mem::replace(&mut self.told.stop, true) {
            self.order(Order::Stop);
        }
    }

    fn kill(&self) {
        self.processes
            .iter()
            .filter(|process| process.status.is_none())
            .for_each(TaskProcess::kill);
    }

    fn ask(&mut self) -> Option<AllocationState> {
        let answer = self.allocation.ask().inspect_err(|error| say(format_args!("{error}"))).ok();
        let (now, verdict) = (Instant::now(), answer.map(|standing| standing.verdict));
        // Once a job is being stopped, the scheduler's end time is no longer its limit.
        self.clock.learn(
            answer.filter(|standing| standing.verdict == AllocationState::Running).as_ref(),
            now,
        );
        self.told.limit = true;
        self.order(Order::TimeLeft(self.clock.left(now)));
        verdict
    }

    fn ask_and_hear(&mut self) {
        if let Some(verdict) = self.ask() {
            self.hear(News::Answer(verdict));
        }
    }

    /// Waits for something to happen and sees to it. Returns the processes that have become idle.
    fn step(&mut self, timeout: Duration) -> Vec<usize> {
        self.signals
            .sleep(self.processes.iter().filter_map(TaskProcess::socket).collect(), timeout);
        while let Some((pid, status)) = process::reap(false) {
            self.hooks.reaped(pid, status);
            if let Some(process) = self.processes.iter_mut().find(|process| process.pid == pid) {
                process.status = Some(status);
            }
        }
        let mut idle = Vec::new();
        for at in 0..self.processes.len() {
            let notes = self.processes[at].notes();
            if !self.policy.is_resumable && notes.iter().any(|note| matches!(note, Note::Resumable))
            {
                self.policy.is_resumable = true;
                complain(self.unit.mark_resumable());
            }
            if !self.job.is_packed() && notes.iter().any(|note| matches!(note, Note::Saved)) {
                self.note(Entry::Checkpoint);
            }
            if notes.iter().any(|note| matches!(note, Note::Doubt)) {
                self.ask_and_hear();
                self.hear_signals();
                self.processes[at].order(Order::Settled);
            }
            idle.extend(notes.iter().any(|note| matches!(note, Note::Idle)).then_some(at));
        }

        self.hear_signals();
        if self.clock.has_a_question(Instant::now()) {
            self.ask_and_hear();
        }
        match self.clock.hour() {
            Hour::Early => {}
            Hour::Late => self.hear(News::Late),
            Hour::Up => self.hear(News::TimeUp),
        }
        if self.looked.is_none_or(|looked| looked.elapsed() >= LOOK_EVERY) {
            complain(self.look_around());
        }
        if self.policy.must_kill(Instant::now()) {
            self.kill();
        }
        idle
    }

    fn hear_signals(&mut self) {
        self.signals.pass_on();
        if let Some(signal) = self.signals.take_stop() {
            self.tell_to_stop();
            let verdict = self.ask();
            // A user sent it. A resumable task has just been told, and twice could break its save.
            if verdict == Some(AllocationState::Running)
                && self.allocation.signals_only_the_supervisor()
                && !self.policy.is_resumable
            {
                tree::signal_all(signal);
            }
            self.hear(News::Signal(verdict));
        }
    }

    fn look_around(&mut self) -> Result<()> {
        self.looked = Some(Instant::now());
        let view = match self.look() {
            // Nobody can read the result of a job whose folder has been removed.
            Err(error) if error.kind() == sendoff_store::ErrorKind::NotFound => {
                self.forced = Some(Failure::Cancelled);
                self.kill();
                return Ok(());
            }
            view => view?,
        };
        if self.is_superseded(&view) {
            let message = "the scheduler gave this attempt up, and started another".into();
            self.forced = Some(Failure::Lost { message });
            self.kill();
            return Ok(());
        }
        let run = self.brief.attempt.run;
        if view.listing.stop_marker(run).is_some()
            || view.listing.has::<sendoff_store::unit::Outcome>(run)
        {
            self.hear(News::Banned);
        }
        if view.listing.has::<RequeueRequest>(self.brief.attempt.number) {
            self.hear(News::Recalled);
        }
        match view.first_exit(self.brief.attempt.number)?.map(|first_exit| first_exit.ending) {
            Some(Ending::Interrupted(cause)) => self.hear(News::PeerStopped(cause)),
            Some(_) => self.kill(),
            None => {}
        }
        let allowance =
            memory::allowance(&self.brief.settings.component_of(self.brief.rank.rank).1)
                .filter(|_| self.allocation.leaves_memory_unwatched());
        if !self.processes.is_empty()
            && allowance.is_some_and(|allowance| tree::resident_bytes() > allowance)
        {
            if self.job.is_packed() {
                worker::kill_greediest(&mut self.processes);
            } else {
                self.forced = Some(Failure::OutOfMemory);
                self.kill();
            }
        }
        Ok(())
    }

    fn hear(&mut self, news: News) {
        self.policy.hear(news, Instant::now());
        let Some(cause) = self.policy.cause() else { return };
        self.tell_to_stop();
        if self.policy.is_cutting_short() && !std::mem::replace(&mut self.told.cut_short, true) {
            self.order(Order::CutShort);
        }
        if self.policy.is_undecided(&Ending::Interrupted(cause)) {
            if !std::mem::replace(&mut self.told.undecided, true) {
                self.log(format_args!(
                    "attempt {} was interrupted by a cancel or a preemption",
                    self.brief.attempt.number
                ));
            }
        } else if self.told.cause.replace(cause) != Some(cause) {
            if self.policy.verdict() == AllocationState::Ending(Cause::Cancelled)
                && self.is_leader()
            {
                // If the supervisor is killed before the outcome, this still keeps the job down.
                complain(self.unit.mark_stopped(self.brief.attempt.run, StopMarker::Cancelled));
            }
            self.note(Entry::Interrupt { cause });
            self.log(format_args!(
                "attempt {} was interrupted: {cause}",
                self.brief.attempt.number
            ));
        }
        self.rescue_if_ending();
    }

    /// Adds a line to the task's own log, where its user looks first.
    fn log(&self, message: std::fmt::Arguments) {
        let stream = if self.brief.settings.merge_stderr == Some(true) {
            Stream::Stdout
        } else {
            Stream::Stderr
        };
        if let Ok(mut log) = files::append(&self.unit.log(stream, self.brief.rank.rank)) {
            let _ = log.write_all(log_line(message).as_bytes());
        }
    }
}

fn complain(result: Result<()>) {
    if let Err(error) = result {
        say(format_args!("{error}"));
    }
}
