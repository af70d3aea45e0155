//! What reaches a command's parent while the command runs: the supervisor's orders, and signals.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Instant,
};

use nix::sys::signal::Signal;
use sendoff_backend::{Settings, Wakeup};
use sendoff_store::{Result, lock};

use crate::signals;

pub(crate) struct CommandControl {
    pub(super) wakeup: Wakeup,
    /// Each signal with whether it has come. Whoever sent it here has mostly sent it to the command too.
    signals: Vec<(i32, Arc<AtomicBool>)>,
    pub(super) orders: Mutex<Orders>,
}

#[derive(Default)]
pub(super) struct Orders {
    /// Since when a resumable command is to save and exit.
    pub stop: Option<Instant>,
    /// Since when any command is to end.
    pub cut_short: Option<Instant>,
    /// Signals that were sent to the job's batch process, which the command stands for.
    pub to_pass_on: Vec<i32>,
    pub answer: Option<bool>,
}

impl CommandControl {
    pub fn install(settings: &Settings) -> Result<Self> {
        let wakeup = Wakeup::install()?;
        let mut numbers = Vec::from_iter(signals::to_handle().chain([Signal::SIGTERM as i32]));
        let chosen = settings.signal_to_stop().number();
        if !numbers.contains(&chosen) && !signal_hook::consts::FORBIDDEN.contains(&chosen) {
            numbers.push(chosen);
        }
        let signals = numbers.into_iter().map(|number| Ok((number, wakeup.on(number)?)));
        Ok(Self { signals: signals.collect::<Result<_>>()?, wakeup, orders: Mutex::default() })
    }

    /// The signals that have come since the last call.
    pub(super) fn take_signals(&self) -> Vec<i32> {
        let come = self.signals.iter().filter(|(_, has_come)| has_come.swap(false, SeqCst));
        come.map(|(number, _)| *number).collect()
    }

    /// Whether SIGTERM is among those that the next such call will give.
    pub(super) fn has_sigterm(&self) -> bool {
        let is_sigterm = |number: i32| number == Signal::SIGTERM as i32;
        self.signals.iter().any(|(number, has_come)| is_sigterm(*number) && has_come.load(SeqCst))
    }

    fn order(&self, change: impl FnOnce(&mut Orders)) {
        change(&mut lock(&self.orders));
        self.wakeup.wake();
    }

    pub fn stop(&self) {
        self.order(|orders| _ = orders.stop.get_or_insert_with(Instant::now));
    }

    pub fn cut_short(&self) {
        self.order(|orders| _ = orders.cut_short.get_or_insert_with(Instant::now));
    }

    pub fn pass_on(&self, signal: i32) {
        self.order(|orders| orders.to_pass_on.push(signal));
    }

    pub fn note_answer(&self, was_signalled: bool) {
        self.order(|orders| orders.answer = Some(was_signalled));
    }
}
