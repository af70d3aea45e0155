//! The signals that stop a job, and those that are meant for its task.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use sendoff_backend::{Allocation, Wakeup};
use sendoff_job::WAKE_SIGNAL;
use sendoff_store::{IoContext, Result, Stat};
use signal_hook::{consts::*, flag};

/// What a user may send a job, and this process can catch and pass on.
const USER_SIGNALS: [i32; 11] = [
    SIGHUP, SIGINT, SIGQUIT, SIGABRT, SIGUSR1, SIGUSR2, SIGCONT, SIGTSTP, SIGURG, SIGXCPU, SIGWINCH,
];

/// Those that are meant for the task, and would end a process that does not expect them.
pub(crate) const USERS_OWN: [i32; 7] =
    [SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU];

/// The same, less SIGUSR1 and SIGUSR2 if this process began with them ignored. A job's script arranges that
/// where the scheduler sends them to every process, and a handler here would undo it for the children.
pub(crate) fn to_handle() -> impl Iterator<Item = i32> {
    let ignored = Stat::of(std::process::id()).map_or(0, |own| own.ignored);
    let is_left =
        move |signal: i32| [SIGUSR1, SIGUSR2].contains(&signal) && ignored & Stat::bit(signal) != 0;
    USERS_OWN.into_iter().filter(move |signal| !is_left(*signal))
}

fn outlive_user_signals() -> Result<()> {
    to_handle()
        .try_for_each(|signal| flag::register(signal, Arc::default()).map(drop))
        .doing("handle signals in", Path::new("this process"))
}

/// A supervisor's signals, each with whether it has come.
pub(crate) struct Signals {
    pub wakeup: Wakeup,
    stops: Vec<(i32, Arc<AtomicBool>)>,
    /// Those that the scheduler does not give the task itself.
    to_pass_on: Vec<(i32, Arc<AtomicBool>)>,
    is_woken: Arc<AtomicBool>,
}

fn take(signals: &[(i32, Arc<AtomicBool>)]) -> impl Iterator<Item = i32> {
    signals.iter().filter(|(_, has_come)| has_come.swap(false, SeqCst)).map(|(signal, _)| *signal)
}

impl Signals {
    pub fn install() -> Result<Self> {
        outlive_user_signals()?;
        let wakeup = Wakeup::install()?;
        let (stops, is_woken) = (vec![(SIGTERM, wakeup.on(SIGTERM)?)], wakeup.on(WAKE_SIGNAL)?);
        Ok(Self { stops, to_pass_on: Vec::new(), is_woken, wakeup })
    }

    /// Whether a control has asked for a look at the folder since the last call.
    pub fn take_wake(&self) -> bool {
        self.is_woken.swap(false, SeqCst)
    }

    /// Adds what is particular to the job's scheduler.
    pub fn adapt_to(&mut self, allocation: &dyn Allocation) -> Result<()> {
        for &signal in allocation.more_stop_signals() {
            self.stops.push((signal, self.wakeup.on(signal)?));
        }
        let to_pass_on: &[i32] = match allocation.signals_only_the_supervisor() {
            // Those that suspend and resume a job come to all of the batch step.
            true if allocation.is_batch_step() => &USERS_OWN,
            true => &USER_SIGNALS,
            false => &[],
        };
        for &signal in to_pass_on {
            self.to_pass_on.push((signal, self.wakeup.on(signal)?));
        }
        Ok(())
    }

    pub fn take_for_the_task(&self) -> Vec<i32> {
        take(&self.to_pass_on).collect()
    }

    pub fn has_stop(&self) -> bool {
        self.stops.iter().any(|(_, has_come)| has_come.load(SeqCst))
    }

    pub fn take_stop(&self) -> Option<i32> {
        take(&self.stops).last()
    }
}
