//! Waiting for many jobs at once, until a deadline or Ctrl-C, with bars on a terminal.

use std::{
    sync::{Arc, Mutex, PoisonError, mpsc},
    thread,
    time::{Duration, Instant},
};

use sendoff::{Handle, State};
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
};

use crate::{
    exit::{Error, Exit, Result},
    output,
    show::bars::Bars,
};

/// So many jobs have a thread that waits for them, and hears why they are held. The rest take turns.
const MAX_WAITERS: usize = 32;
const REDRAW: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Timeout {
    /// Stop waiting after this long, such as 30s or 2h; a bare number is minutes. The jobs go on.
    #[arg(long, value_name = "TIME", value_parser = sendoff::parse_duration)]
    timeout: Option<Duration>,
}

#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Timeout {
    pub fn start(&self) -> Deadline {
        Deadline(self.timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }
}

impl Deadline {
    pub fn left(self) -> Duration {
        self.0.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()))
    }
}

fn no_thread(cause: std::io::Error) -> Error {
    Error::new(Exit::FILE, format!("cannot start a thread: {cause}"))
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new().spawn(work).map(drop).map_err(no_thread)
}

fn lock<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes Ctrl-C and SIGTERM end the program with these words, since they do not end the jobs.
pub fn on_interrupt(say: String) -> Result<()> {
    static WORDS: Mutex<Option<String>> = Mutex::new(None);
    if lock(&WORDS).replace(say).is_some() {
        return Ok(());
    }
    let mut signals = Signals::new([SIGINT, SIGTERM]).map_err(no_thread)?;
    spawn(move || {
        for signal in signals.forever() {
            hide_bars();
            lock(&WORDS).iter().for_each(|words| output::complain(words));
            // A shell ends its loop only for a program that died of the signal.
            let _ = signal_hook::low_level::emulate_default_handler(signal);
        }
    })
}

fn hide_bars() {
    let _ = output::BARS.clear();
    output::BARS.set_draw_target(indicatif::ProgressDrawTarget::hidden());
}

#[derive(Default)]
struct Board {
    unfinished: Vec<Handle>,
    all: usize,
}

/// Jobs that are waited for. The SDK asks the scheduler about all of them in one query.
pub struct Waiting {
    board: Arc<Mutex<Board>>,
    turns: (mpsc::Sender<Handle>, Arc<Mutex<mpsc::Receiver<Handle>>>),
    endings: (mpsc::Sender<Ending>, mpsc::Receiver<Ending>),
    waiters: usize,
}

type Ending = (Handle, sendoff::Result<State>);

impl Waiting {
    pub fn new(jobs: &[Handle]) -> Result<Self> {
        let (give, take) = mpsc::channel();
        let turns = (give, Arc::new(Mutex::new(take)));
        let mut waiting =
            Self { board: Arc::default(), turns, endings: mpsc::channel(), waiters: 0 };
        jobs.iter().try_for_each(|job| waiting.add(job))?;
        if let Some(mut bars) = Bars::new() {
            // In a thread of its own, so that a scheduler that hangs delays no ending.
            let board = Arc::downgrade(&waiting.board);
            spawn(move || {
                while let Some(board) = board.upgrade() {
                    let (unfinished, all) = {
                        let board = lock(&board);
                        (board.unfinished.clone(), board.all)
                    };
                    bars.draw(&unfinished, all);
                    thread::sleep(REDRAW);
                }
            })?;
        }
        Ok(waiting)
    }

    pub fn add(&mut self, job: &Handle) -> Result<()> {
        let mut board = lock(&self.board);
        board.all += 1;
        board.unfinished.push(job.clone());
        if let Some(ended) = job.wait_timeout(Duration::ZERO).transpose() {
            let _ = self.endings.0.send((job.clone(), ended));
            return Ok(());
        }
        let _ = self.turns.0.send(job.clone());
        if self.waiters < MAX_WAITERS {
            self.waiters += 1;
            let (turns, endings) = (self.turns.1.clone(), self.endings.0.clone());
            let board = Arc::downgrade(&self.board);
            let again = self.turns.0.clone();
            spawn(move || {
                let next = || lock(&turns).recv().ok().filter(|_| board.strong_count() > 0);
                while let Some(job) = next() {
                    match job.wait_timeout(Duration::from_secs(2)).transpose() {
                        Some(ended) => drop(endings.send((job, ended))),
                        None => drop(again.send(job)),
                    }
                }
            })?;
        }
        Ok(())
    }

    pub fn unfinished(&self) -> Vec<Handle> {
        lock(&self.board).unfinished.clone()
    }

    /// The next job to finish. `None` once all have, or after `patience`.
    pub fn next(&self, patience: Duration) -> Result<Option<(Handle, State)>> {
        if lock(&self.board).unfinished.is_empty() {
            return Ok(None);
        }
        let Ok((job, state)) = self.endings.1.recv_timeout(patience) else { return Ok(None) };
        lock(&self.board).unfinished.retain(|other| other.id() != job.id());
        Ok(Some((job, state?)))
    }

    /// Waits for all, and says whether they finished in time.
    pub fn finish(self, deadline: Deadline) -> Result<bool> {
        while self.next(deadline.left())?.is_some() {}
        Ok(self.unfinished().is_empty())
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        hide_bars();
    }
}
