//! What a supervisor holds, and its simplest actions. The other modules add methods to this type.

use std::{
    io::Write,
    path::PathBuf,
    process::ExitStatus,
    time::{Duration, Instant},
};

use sendoff_backend::{Allocation, AllocationState, BackendKind, tree};
use sendoff_job::{StoredJob, UnitView};
use sendoff_store::{
    Attempt, Cause, Ending, Entry, Failure, FirstRankExit, JournalWriter, Result, Unit, files,
    notice::{log_error, log_line},
};

use super::{
    clock::{Clock, TimeStage},
    link::{Audience, Link},
    policy::Policy,
};
use crate::{
    Runs, TaskProcess, share,
    signals::Signals,
    wire::{TASK_ROLE, TaskSetup, ToTask},
};

/// How often the clock is read.
pub(super) const TICK: Duration = Duration::from_millis(100);
/// A sleep that lasts this much too long means that the job was suspended.
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);

pub(super) struct Supervisor<'a> {
    pub job: &'a StoredJob,
    pub unit: Unit,
    pub setup: TaskSetup,
    pub allocation: Box<dyn Allocation>,
    pub signals: Signals,
    journal: JournalWriter,
    pub policy: Policy,
    pub clock: Clock,
    /// A job has one, and a worker has one for each slot.
    pub processes: Vec<TaskProcess>,
    pub hooks: HookState,
    pub done: Done,
    pub looks: Looks,
    pub link: Option<Link>,
    pub memory_checked: Option<Instant>,
    pub meter: UsageMeter,
    /// Where this attempt begins in the log of errors.
    pub log_start: u64,
    /// How long the job has been suspended.
    paused: Duration,
    /// Why the supervisor killed the processes, if not for an interruption.
    pub forced: Option<Failure>,
}

/// What must happen only once in an attempt, and has.
#[derive(Default)]
pub(super) struct Done {
    pub signalled: bool,
    pub stop: bool,
    pub cut_short: bool,
    pub recorded_cause: Option<Cause>,
    pub logged_undecided: bool,
    pub marked_interrupted: bool,
    pub stranded: bool,
    pub requeue: bool,
    /// A worker has left because the items that remain wait for their parents.
    pub left_to_wait: bool,
}

#[derive(Default)]
pub(super) struct Looks {
    pub last: Option<Instant>,
    pub is_called_for: bool,
    /// How many requests for signals have been read.
    pub signal_requests: u32,
    /// The first ending of a rank without a result, as of the last look.
    pub first_exit: Option<Ending>,
}

pub(super) struct UsageMeter {
    pub began: Instant,
    /// When the last measurement was, and the ticks of CPU time that it found.
    pub last: (Instant, u64),
    /// It is `None` before the first.
    pub pause: Option<Duration>,
}

#[derive(Default)]
pub(super) struct HookState {
    /// What the prologs have handed on.
    pub variables: Vec<(String, String)>,
    /// The latest hook's pid, and its status once it has ended.
    pub process: Option<(u32, Option<ExitStatus>)>,
    /// An epilog runs only if the attempt got as far as its prolog.
    pub has_reached_node: bool,
    pub has_reached_rank: bool,
}

/// A full disk must not stop the supervisor from saving or requeueing the job.
pub(super) fn log_if_failed<T>(result: Result<T>) {
    let _ = result.inspect_err(log_error);
}

impl<'a> Supervisor<'a> {
    pub fn new(
        job: &'a StoredJob,
        (view, attempt): (UnitView, Attempt),
        allocation: Box<dyn Allocation>,
        (signals, started): (Signals, Instant),
    ) -> Result<Self> {
        let (index, rank) = (view.index, allocation.rank_info().clone());
        let (settings, folder) = (job.settings(&view)?, job.folder.root().into());
        let (processes, hooks, done, looks, link, memory_checked, paused, forced) =
            Default::default();
        let journal = JournalWriter::open(&view.unit.journal(attempt.number, rank.rank))?;
        let mut policy =
            Policy::new(settings.is_resumable() || view.listing.is_resumable(), job.is_packed());
        policy.is_command = job.spec.shape.is_command();
        let clock = Clock::new(started, &settings, rank.rank == 0, allocation.limit_at_start());
        let unit = view.unit;
        let setup = TaskSetup {
            cpus: share::cpus(&settings, rank.rank, allocation.cpus()),
            folder,
            job: job.spec.id,
            unit: index,
            settings,
            attempt,
            rank,
            slot: 0,
            is_in_slurm: job.spec.backend == BackendKind::Slurm,
            is_batch_step: allocation.is_batch_step(),
        };
        Ok(Self {
            job,
            unit,
            setup,
            allocation,
            signals,
            journal,
            policy,
            clock,
            processes,
            hooks,
            done,
            looks,
            link,
            memory_checked,
            meter: UsageMeter { began: started, last: (started, 0), pause: None },
            log_start: 0,
            paused,
            forced,
        })
    }

    /// The time by a clock that stands still while the job is suspended.
    pub fn now(&self) -> Instant {
        Instant::now() - self.paused
    }

    pub fn is_leader(&self) -> bool {
        self.setup.rank.rank == 0
    }

    pub fn look(&self) -> Result<UnitView> {
        self.job.read_unit(self.setup.unit)
    }

    /// A node that has lost touch with its scheduler runs on, while the job starts again elsewhere.
    pub fn is_superseded(&self, view: &UnitView) -> bool {
        view.attempts() > self.setup.attempt.number
    }

    pub fn record(&self, entry: Entry) {
        log_if_failed(self.journal.write(entry));
    }

    /// Records this rank's ending as the attempt's, unless another rank has ended first.
    pub fn record_first_exit(&mut self, ending: &Ending) {
        let TaskSetup { attempt, rank, .. } = &self.setup;
        let node = attempt.hosts.get(rank.node_rank as usize).cloned().unwrap_or_default();
        let first_exit = FirstRankExit { rank: rank.rank, node, ending: ending.clone() };
        log_if_failed(self.unit.claim(attempt.number, &first_exit));
        self.looks.is_called_for = true;
        self.tell_ranks(Audience::All);
    }

    pub fn error_log(&self) -> PathBuf {
        self.unit.log(self.setup.settings.error_stream(), self.setup.rank.rank)
    }

    /// Adds a line to the task's own log, where its user looks first.
    pub fn log(&self, message: impl std::fmt::Display) {
        let _ = files::append(&self.error_log())
            .map(|mut log| log.write_all(log_line(message).as_bytes()));
    }

    pub fn start_process(&self, slot: usize) -> Result<TaskProcess> {
        let (spec, settings) = (&self.job.spec, &self.setup.settings);
        // A command's launcher goes around the command itself.
        let launcher = settings.launcher.iter().flatten().filter(|_| !spec.shape.is_command());
        let argv: Vec<String> = launcher.cloned().chain(spec.program.argv(&[TASK_ROLE])).collect();
        let runs = if self.job.is_packed() { Runs::ManyItems } else { Runs::TheRank };
        let setup = TaskSetup { slot: slot as u32, ..self.setup.clone() };
        let mut process = TaskProcess::start(self.job, &setup, runs, &argv, &self.hooks.variables)?;
        if self.clock.is_confirmed() || settings.timeout.is_some() {
            process.send(&ToTask::TimeLeft(self.clock.left(Instant::now())));
        }
        Ok(process)
    }

    pub fn tell_all(&mut self, message: ToTask) {
        self.processes.iter_mut().for_each(|process| process.send(&message));
    }

    pub fn kill(&self) {
        let living = self.processes.iter().filter(|process| process.status.is_none());
        living.for_each(TaskProcess::kill);
    }

    /// Sleeps until something happens, and notes which processes have ended.
    pub fn sleep(&mut self, timeout: Duration) {
        let sockets = self.processes.iter().filter_map(TaskProcess::to_poll);
        let sockets = sockets.chain(self.link.as_ref().map(Link::to_poll)).collect();
        let began = Instant::now();
        self.signals.wakeup.sleep(sockets, timeout);
        if let Some(pause) =
            began.elapsed().checked_sub(timeout).filter(|pause| *pause >= SHORTEST_PAUSE)
        {
            self.paused += pause;
            self.clock.note_pause(Instant::now());
        }
        self.looks.is_called_for |=
            self.signals.take_wake() | self.link.as_mut().is_some_and(Link::exchange);
        while let Some((pid, status)) = tree::reap(false) {
            let tasks = self.processes.iter_mut().map(|process| (process.pid, &mut process.status));
            let hook = self.hooks.process.iter_mut().map(|(pid, status)| (*pid, status));
            for (_, own) in tasks.chain(hook).filter(|(own, _)| *own == pid) {
                *own = Some(status);
            }
        }
    }

    /// Asks the scheduler what it is doing with the job. It gives `None` if there is no answer.
    pub fn ask(&mut self) -> Option<AllocationState> {
        if self.signals.has_stop() {
            self.allocation.note_stop_signal();
        }
        let answer = match self.clock.is_confirmed() || self.done.stop {
            true => self.allocation.ask(),
            false => self.allocation.ask_for_limit(),
        };
        let (answer, now) = (answer.inspect_err(log_error).ok(), Instant::now());
        // Once a job is being stopped, the scheduler's end time is no longer its limit.
        let running = answer.filter(|status| status.state == AllocationState::Running);
        let is_first =
            !self.clock.is_confirmed() && self.is_leader() && self.setup.attempt.world_size > 1;
        if let Some(status) = running.filter(|_| is_first) {
            log_if_failed(
                self.unit
                    .claim(self.setup.attempt.number, &self.clock.for_other_ranks(&status, now)),
            );
            self.tell_ranks(Audience::All);
        }
        self.clock.learn(running.as_ref(), now);
        let needs_overtime = running.is_some()
            && self.clock.overtime.is_none()
            && self.clock.stage_at(now) >= self.first_heeded_stage();
        if needs_overtime {
            self.clock.overtime = self.allocation.overtime().inspect_err(log_error).ok();
        }
        self.clock
            .confirm(running.is_some() && (!needs_overtime || self.clock.overtime.is_some()), now);
        self.tell_all(ToTask::TimeLeft(self.clock.left(Instant::now())));
        answer.map(|status| match status.state {
            // A command that answers SIGTERM by requeueing its job also does so when it is cancelled.
            AllocationState::Requeueing(Cause::Requeued)
                if self.policy.is_command
                    && !self.done.requeue
                    && self.allocation.was_cancelled_first() =>
            {
                AllocationState::Ending(Cause::Cancelled)
            }
            state => state,
        })
    }

    /// A task that cannot save has no use for a warning.
    pub fn first_heeded_stage(&self) -> TimeStage {
        if self.policy.is_resumable || self.job.is_packed() {
            TimeStage::Late
        } else {
            TimeStage::Up
        }
    }
}
