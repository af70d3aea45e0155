//! Watching a command until it has ended, and stopping it when that is due.

use std::{
    io,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Command, ExitStatus},
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use sendoff_backend::tree;
use sendoff_store::{Stat, lock};

use super::{
    control::CommandControl,
    member,
    reported::ReportedMetrics,
    shield::{self, SEARCH_EVERY},
    stop::{LONGEST_SAVE, Stop, TICK},
    warning::SaveCheck,
};
use crate::{
    Context, FromTask,
    child::outcome::{SIGNAL_LAG, wait_for},
    pipes::Pipes,
};

/// A scheduler's SIGTERM that is younger than this makes ours needless.
const RECENT: Duration = Duration::from_secs(5);
/// A shell that is the batch process passes on a signal that its whole group has just had.
const ECHO: Duration = Duration::from_secs(1);

/// A command that ends this soon is spared the thread that copies its output, which costs as much as it.
const BRIEF: Duration = Duration::from_millis(5);

pub(super) struct Ended {
    pub status: ExitStatus,
    /// `None` if no stop signal is known to have been sent while it ran.
    pub was_reached: Option<bool>,
    /// True if any other signal came, such as the warning of sbatch's `--signal`.
    pub was_warned: bool,
}

struct Watch<'a> {
    context: &'a Context,
    control: &'a CommandControl,
    signal_steps: &'a dyn Fn(Signal) -> bool,
    pid: u32,
    stop_signal: Signal,
    status: Option<ExitStatus>,
    stop: Option<Stop<'a>>,
    /// True once the command has been sent its stop signal, or a last SIGTERM.
    is_told: bool,
    /// When SIGTERM last came to every process.
    sigterm: Option<Instant>,
    /// The signals that came to the batch process's whole group, and are yet to be passed on.
    to_the_group: Vec<i32>,
    passed_to_all: Option<(i32, Instant)>,
    has_told_of_a_gap: bool,
    was_reached: Option<bool>,
    was_warned: bool,
}

pub(super) fn run(
    mut command: Command,
    context: &Context,
    control: &CommandControl,
    pipes: &mut Pipes,
    (saves, reported): (&mut SaveCheck, &mut ReportedMetrics),
) -> io::Result<Ended> {
    let (setup, is_packed) = (&context.shared.setup, context.shared.job.is_packed());
    let stop_signal = Signal::try_from(setup.settings.signal_to_stop().number())?;
    // These came before the command could hear them.
    control.take_signals();
    let pid = shield::spawn(command.process_group(0), stop_signal != Signal::SIGTERM)?;
    drop(command);
    let signal_steps = |signal: Signal| {
        // A worker's other slots may have steps too.
        (!is_packed).then(|| context.shared.tell(&FromTask::SignalSteps(signal as i32))).is_some()
    };
    let (status, stop, is_told, sigterm, to_the_group, was_reached, was_warned) =
        Default::default();
    let signal_steps = &signal_steps;
    let mut watch = Watch {
        context,
        control,
        signal_steps,
        pid,
        stop_signal,
        status,
        stop,
        is_told,
        sigterm,
        to_the_group,
        passed_to_all: None,
        has_told_of_a_gap: false,
        was_reached,
        was_warned,
    };
    control.wakeup.sleep(Vec::new(), BRIEF);
    watch.reap();
    if tree::has_children() {
        pipes.start().inspect_err(|_| tree::kill_all())?;
    }
    watch.until_the_end(saves, reported);
    let was_terminated = watch.status.is_some_and(|it| it.signal() == Some(Signal::SIGTERM as i32));
    if setup.is_batch_step && (watch.sigterm.is_some() || was_terminated) {
        await_steps(context);
    }
    tree::kill_all();
    let status = watch.status.unwrap_or(ExitStatus::from_raw(Signal::SIGKILL as i32));
    Ok(Ended { status, was_reached: watch.was_reached, was_warned: watch.was_warned })
}

/// srun exits when its job is ended, while its tasks still have their time to save.
fn await_steps(context: &Context) {
    let mut tasks = member::tasks_of_own_steps(context.job_id(), context.attempt);
    wait_for(LONGEST_SAVE, || {
        tasks.retain(|task| Stat::of(task.pid).is_some_and(|now| now.started == task.started));
        tasks.is_empty()
    });
}

impl Watch<'_> {
    /// Orphans become this process's children, and are reaped along the way.
    fn reap(&mut self) {
        while let Some((pid, status)) = tree::reap(false) {
            self.status = self.status.or((pid == self.pid).then_some(status));
        }
    }

    fn until_the_end(&mut self, saves: &mut SaveCheck, reported: &mut ReportedMetrics) {
        let mut next_search = Instant::now() + SEARCH_EVERY;
        loop {
            self.reap();
            if self.status.is_some()
                && self.sigterm.is_none()
                && self.stop.is_none()
                && tree::has_children()
            {
                // A wrapper may have died of a signal that is still on its way here, and left a saver.
                wait_for(SIGNAL_LAG, || self.control.has_sigterm());
            }
            self.heed_signals();
            let may_have_a_saver = self.status.is_none() || self.sigterm.is_some();
            let has_orders = may_have_a_saver && self.heed_orders();
            let has_exited = self.status.is_some();
            self.stop.iter_mut().for_each(Stop::advance);
            if self.stop.as_mut().map_or(has_exited, |stop| stop.is_over(has_exited)) {
                return;
            }
            if self.was_reached == Some(true) {
                saves.note_stop();
            }
            let is_shielded = self.stop_signal != Signal::SIGTERM && self.sigterm.is_none();
            if is_shielded && next_search <= Instant::now() {
                let gap;
                (next_search, gap) = shield::search(self.pid, &|| self.control.has_sigterm());
                if let Some(gap) = gap.filter(|_| !self.has_told_of_a_gap) {
                    self.has_told_of_a_gap = true;
                    self.context.warn(gap);
                }
            }
            let is_stopping = has_orders || self.stop.is_some();
            reported.take_in_if_due(is_stopping);
            self.control.wakeup.sleep(Vec::new(), if is_stopping { TICK } else { SEARCH_EVERY });
        }
    }

    fn heed_signals(&mut self) {
        for signal in self.control.take_signals() {
            self.was_warned = true;
            if self.context.shared.setup.is_batch_step {
                self.to_the_group.push(signal);
            }
            if signal == Signal::SIGTERM as i32 {
                self.note_sigterm();
            } else if self.context.shared.setup.settings.is_a_stop(signal) {
                self.was_reached = Some(true);
            }
        }
    }

    fn note_sigterm(&mut self) {
        self.sigterm = Some(Instant::now());
        if self.stop.is_some() {
            return;
        }
        let mut stop = Stop::by_the_scheduler();
        // A process that has gone by now may have gone for the signal.
        let is_reached = stop.has_reached_any() || self.status.is_some() || {
            std::thread::sleep(SIGNAL_LAG);
            stop.note_who_has_had_sigterm();
            stop.has_reached_any() || Stat::of(self.pid).is_none()
        };
        self.was_reached = self.was_reached.max(Some(is_reached));
        if self.stop_signal == Signal::SIGTERM {
            self.stop = Some(stop);
        } else {
            // The supervisor's order may come only after the command has exited.
            self.control.stop();
        }
    }

    /// Says whether an order is still to be carried out.
    fn heed_orders(&mut self) -> bool {
        let mut orders = lock(&self.control.orders);
        let to_pass_on = std::mem::take(&mut orders.to_pass_on);
        let is_resumable = self.context.shared.setup.settings.is_resumable();
        let order = if is_resumable { orders.stop } else { orders.cut_short };
        drop(orders);
        to_pass_on.into_iter().for_each(|signal| self.pass_on(signal));
        let Some(since) = order.filter(|_| !self.is_told) else { return false };
        if self.stop_signal == Signal::SIGTERM {
            // A second SIGTERM could break into the save that the first began.
            self.is_told = self.sigterm.is_some_and(|time| time + RECENT > since);
            if self.is_told || since.elapsed() < SIGNAL_LAG {
                return !self.is_told;
            }
        }
        let tell = if is_resumable { Stop::savers } else { Stop::everything };
        let stop = tell(self.stop_signal, self.signal_steps);
        self.was_reached = self.was_reached.max(Some(stop.has_reached_any()));
        (self.stop, self.is_told) = (Some(stop), true);
        false
    }

    /// `scancel --batch` signals the batch process alone, and `--full` its group, which this one is in.
    fn pass_on(&mut self, number: i32) {
        std::thread::sleep(TICK);
        self.heed_signals();
        let is_for_all = self.to_the_group.extract_if(.., |own| *own == number).count() > 0;
        let Ok(signal) = Signal::try_from(number) else { return };
        let is_resumable = self.context.shared.setup.settings.is_resumable();
        let is_a_stop = self.context.shared.setup.settings.is_a_stop(number);
        let is_ignored = Stat::of(self.pid).is_some_and(|own| own.ignored & Stat::bit(number) != 0);
        self.was_warned = true;
        let is_an_echo = |(own, time): (i32, Instant)| own == number && time.elapsed() < ECHO;
        match is_for_all {
            true => {
                tree::signal_all(number);
                self.passed_to_all = Some((number, Instant::now()));
            }
            false if self.passed_to_all.is_some_and(is_an_echo) => return,
            // The order to stop comes with it.
            false if signal == Signal::SIGTERM && is_resumable => return,
            false => tree::send(self.pid, signal),
        }
        self.was_reached = self.was_reached.max(is_a_stop.then_some(!is_ignored));
    }
}
