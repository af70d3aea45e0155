//! Carrying out a [`Plan`], and knowing when the processes that were told have had their time.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use sendoff_backend::tree;
use sendoff_store::Stat;

use super::{
    member::{self, Kind, Member},
    plan::{Plan, Planner},
};

/// How often processes are looked at during a stop.
pub(super) const TICK: Duration = Duration::from_millis(50);
/// A program that was told, and does nothing for this long, is waiting for its subprocesses.
const IDLE: Duration = Duration::from_secs(6);
/// The same, where the kernel says that it waits for a child. A shell's command gets as long to end.
const WAITING: Duration = Duration::from_secs(1);
/// What the end of a pipeline gets after the command has exited.
const TIME_TO_FLUSH: Duration = Duration::from_secs(1);
/// What a wrapper gets to exit after the last save, before it is taken to have gone on to more work.
const TIME_TO_WRAP_UP: Duration = Duration::from_secs(5);
/// A service in the background may catch the signal and live on, so it is not awaited for ever.
pub(super) const LONGEST_SAVE: Duration = Duration::from_secs(600);

pub(super) struct Stop<'a> {
    signal: Signal,
    /// The processes as they were at first. Later ones are part of the save.
    members: Vec<Member>,
    plan: Plan,
    /// Has the scheduler signal the job's steps, and says whether it will.
    signal_steps: &'a dyn Fn(Signal) -> bool,
    /// The signals that the steps have been sent in that way.
    sent_to_steps: Vec<Signal>,
    /// False if everything got the signal, as it does from a scheduler.
    is_aimed: bool,
    began: Instant,
    /// For each program with postponed subprocesses: the work that it has done, and since when that has stood still.
    idle: Vec<(u32, u64, Instant)>,
    first_end: Option<Instant>,
    last_end: Option<Instant>,
}

impl<'a> Stop<'a> {
    fn new(signal: Signal, signal_steps: &'a dyn Fn(Signal) -> bool) -> Self {
        let members = tree::described().into_iter().map(Member::of).collect();
        let (plan, sent_to_steps, is_aimed, idle, first_end, last_end) = Default::default();
        let began = Instant::now();
        Self {
            signal,
            members,
            plan,
            signal_steps,
            sent_to_steps,
            is_aimed,
            began,
            idle,
            first_end,
            last_end,
        }
    }

    /// The scheduler has sent SIGTERM to every process, so those that are left may be saving.
    pub fn by_the_scheduler() -> Self {
        let mut stop = Self::new(Signal::SIGTERM, &|_| false);
        stop.note_who_has_had_sigterm();
        stop
    }

    /// A process also blocks a signal while its handler runs, but the signal is then no longer pending.
    pub fn note_who_has_had_sigterm(&mut self) {
        let is_spared = |member: &Member| {
            member.ignores(self.signal)
                || member.blocks(self.signal) && member::has_pending(member.stat.pid, self.signal)
        };
        let reached = self.members.iter().filter(|member| !is_spared(member));
        self.plan.told = reached.map(|member| member.stat.pid).collect();
    }

    /// Signals every process, as a scheduler does.
    pub fn everything(signal: Signal, signal_steps: &'a dyn Fn(Signal) -> bool) -> Self {
        let mut stop = Self::new(signal, signal_steps);
        stop.tell_everything();
        stop
    }

    /// Signals the processes that can use it, or all if none catches it.
    pub fn savers(signal: Signal, signal_steps: &'a dyn Fn(Signal) -> bool) -> Self {
        let mut stop = Self::new(signal, signal_steps);
        stop.carry_out(|top| top.stat.parent == std::process::id());
        stop.is_aimed = stop.has_reached_any();
        if !stop.is_aimed {
            stop.tell_everything();
        }
        stop
    }

    pub fn has_reached_any(&self) -> bool {
        !self.plan.told.is_empty()
    }

    fn member(&self, pid: u32) -> Option<Member> {
        self.members.iter().find(|member| member.stat.pid == pid).copied()
    }

    /// The process as it is now, unless it has ended.
    fn living(&self, pid: u32) -> Option<Stat> {
        Stat::of(pid)
            .filter(|now| self.member(pid).is_some_and(|it| it.stat.started == now.started))
    }

    fn tell_everything(&mut self) {
        let reached = self.members.iter().filter(|member| !member.ignores(self.signal));
        Vec::from_iter(reached.map(|member| member.stat.pid))
            .into_iter()
            .for_each(|it| self.tell(it));
    }

    fn tell(&mut self, pid: u32) {
        let through_the_scheduler = match self.member(pid).map(|member| member.kind) {
            Some(Kind::ShieldedSrun) => Some(member::STEP_STOP),
            // srun passes only these two on. To SIGTERM it answers by killing its tasks.
            Some(Kind::Srun) => {
                Some(self.signal).filter(|it| !matches!(it, Signal::SIGUSR1 | Signal::SIGUSR2))
            }
            _ => None,
        };
        let is_sent = |signal| self.sent_to_steps.contains(&signal) || (self.signal_steps)(signal);
        match through_the_scheduler.filter(|signal| is_sent(*signal)) {
            Some(signal) => self.sent_to_steps.push(signal),
            None if self.living(pid).is_some() => tree::send(pid, self.signal),
            None => {}
        }
        self.plan.told.push(pid);
    }

    fn carry_out(&mut self, is_top: impl Fn(&Member) -> bool) {
        let mut plan = Planner { members: &self.members, signal: self.signal }.plan(is_top);
        // A shell that reads what the saver prints would block it.
        plan.paused.retain(|shell| !member::reads_a_pipe(*shell));
        plan.paused.iter().for_each(|shell| tree::send(*shell, Signal::SIGSTOP));
        // Parents come first, so that a trap is due before the end of the command that it waits for.
        let in_order = self.members.iter().map(|member| member.stat.pid);
        let told = Vec::from_iter(in_order.filter(|pid| plan.told.contains(pid)));
        told.into_iter().for_each(|pid| self.tell(pid));
        self.plan.paused.extend(plan.paused);
        self.plan.awaited.extend(plan.awaited);
        self.plan.postponed.extend(plan.postponed);
        self.plan.in_the_way.extend(plan.in_the_way);
    }

    fn is_below(&self, pid: u32, ancestor: u32) -> bool {
        let parent = |pid: &u32| Some(self.member(*pid)?.stat.parent);
        std::iter::successors(parent(&pid), parent)
            .take(self.members.len())
            .any(|it| it == ancestor)
    }

    fn is_waiting(&mut self, program: Stat) -> bool {
        let work = member::work_done(&program);
        self.idle.retain(|(pid, before, _)| {
            *pid != program.pid || *before == work && !program.is_active
        });
        let Some((.., since)) = self.idle.iter().find(|(pid, ..)| *pid == program.pid) else {
            self.idle.push((program.pid, work, Instant::now()));
            return false;
        };
        since.elapsed() >= if member::waits_for_a_child(program.pid) { WAITING } else { IDLE }
    }

    /// Takes the steps that have become due.
    pub fn advance(&mut self) {
        for (parent, child) in std::mem::take(&mut self.plan.postponed) {
            let is_fork = self.member(child).is_some_and(|child| child.stat.is_fork());
            match self.living(parent).map(|parent| self.is_waiting(parent)) {
                Some(false) => self.plan.postponed.push((parent, child)),
                // Its handler would save a state that is older than its parent's.
                None if is_fork => {}
                _ => self.carry_out(|top| top.stat.pid == child),
            }
        }
        if self.began.elapsed() >= WAITING {
            std::mem::take(&mut self.plan.in_the_way).into_iter().for_each(|pid| self.tell(pid));
        }
        // An inner shell comes before those above it, which then wait for its traps too.
        for shell in std::mem::take(&mut self.plan.paused) {
            let below = self.plan.told.iter().chain(&self.plan.awaited);
            let is_saving = |pid: &u32| self.is_below(*pid, shell) && self.living(*pid).is_some();
            if self.living(shell).is_none() {
                continue;
            } else if below.copied().any(|pid| is_saving(&pid)) {
                // A scheduler sends SIGCONT with each SIGTERM.
                tree::send(shell, Signal::SIGSTOP);
                self.plan.paused.push(shell);
            } else {
                self.tell(shell);
                tree::send(shell, Signal::SIGCONT);
            }
        }
    }

    /// Whether what is left of the command may be killed.
    pub fn is_over(&mut self, has_exited: bool) -> bool {
        let Plan { told, paused, awaited, .. } = &self.plan;
        let lives = |pid: &u32| self.living(*pid).is_some();
        let (have_all_ended, has_any_ended) =
            (!told.iter().chain(paused).chain(awaited).any(lives), !told.iter().all(lives));
        let is_held_up = has_exited || has_any_ended && !paused.is_empty();
        let has_lasted = |since: &mut Option<Instant>, time| {
            since.get_or_insert_with(Instant::now).elapsed() >= time
        };
        match (have_all_ended, has_exited) {
            (false, _) => is_held_up && has_lasted(&mut self.first_end, LONGEST_SAVE),
            (true, true) if !self.is_aimed || !tree::has_children() => true,
            (true, true) => has_lasted(&mut self.last_end, TIME_TO_FLUSH),
            (true, false) => self.is_aimed && has_lasted(&mut self.last_end, TIME_TO_WRAP_UP),
        }
    }
}
