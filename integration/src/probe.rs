//! Tasks that show when they run and end when they are told to, and questions about their jobs.

use std::{fs, path::PathBuf, thread::sleep, time::Duration};

use sendoff::{Cause, Context, EventKind, Failure, Job, Task, task};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Bed, until};

/// The line between a test and one job. A task can capture it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Probe(PathBuf);

/// What [`Probe::counter`] returns.
#[derive(Debug, Serialize, Deserialize)]
pub struct Count {
    /// The step at which the last attempt began.
    pub first: u64,
    pub steps: u64,
    pub sum: u64,
}

impl Count {
    /// Whether the sum is right and was not begun anew.
    pub fn has_resumed(&self) -> bool {
        self.first > 0 && self.sum == (0..self.steps).sum::<u64>()
    }
}

impl Probe {
    pub fn new(bed: &Bed, name: &str) -> Self {
        Self(bed.path(name))
    }

    fn file(&self, suffix: impl ToString) -> PathBuf {
        self.0.with_extension(suffix.to_string())
    }

    /// In the task: says that this attempt is at work.
    pub fn arrive(&self, ctx: &Context) -> std::io::Result<()> {
        fs::write(self.file(ctx.attempt()), "")
    }

    pub fn has_run(&self, attempt: u32) -> bool {
        self.file(attempt).exists()
    }

    #[track_caller]
    pub fn await_attempt(&self, attempt: u32) {
        until(&format!("attempt {attempt} is at work"), || self.has_run(attempt));
    }

    /// Lets the task end.
    pub fn open(&self) {
        fs::write(self.file("gate"), "").unwrap();
    }

    pub fn is_open(&self) -> bool {
        self.file("gate").exists()
    }

    /// A resumable task that adds up numbers.
    pub fn counter(&self) -> Task<Count> {
        task!([probe = self.clone()], |ctx| {
            let (mut steps, mut sum): (u64, u64) = ctx.restore()?.unwrap_or_default();
            let first = steps;
            while !probe.is_open() {
                (steps, sum) = (steps + 1, sum + steps);
                ctx.checkpoint(&(steps, sum))?;
                probe.arrive(ctx)?;
                sleep(Duration::from_millis(50));
            }
            Ok(Count { first, steps, sum })
        })
    }

    /// A task without checkpoints, which returns the number of its attempt.
    pub fn plain(&self) -> Task<u32> {
        task!([probe = self.clone()], |ctx| {
            probe.arrive(ctx)?;
            until("the gate opens", || probe.is_open());
            Ok(ctx.attempt())
        })
    }
}

/// A generic task from a library crate.
pub fn echo<T: Serialize + DeserializeOwned + Send + 'static>(value: T) -> Task<T> {
    task!([value], |_| Ok(value))
}

/// Waits for a job that must fail, and says why it did.
#[track_caller]
pub fn failure_of<R: DeserializeOwned>(job: &Job<R>) -> Failure {
    let Err(error) = job.result() else { panic!("{job:?} completed") };
    error.failure().unwrap_or_else(|| panic!("{error}")).clone()
}

/// The causes of the job's interruptions so far.
#[track_caller]
pub fn interruptions<R>(job: &Job<R>) -> Vec<Cause> {
    let events = job.events().unwrap().into_iter();
    events
        .filter(|event| event.event == EventKind::Interrupt)
        .flat_map(|event| event.cause)
        .collect()
}

/// The message of a call that must fail.
#[track_caller]
pub fn refusal<T>(result: sendoff::Result<T>) -> String {
    result.err().expect("it was not refused").to_string()
}

/// Asserts that a text has each of some words.
#[track_caller]
pub fn assert_says(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in: {text}");
    }
}
