//! What slurmstepd writes in a job's log as it ends the job.
//!
//! A job that is cancelled in the very second of a preemption's notice has the same row in squeue as
//! one that is preempted without a grace time. These words can prove the preemption. They cannot
//! prove the cancel, since an order to kill that has to be sent again no longer gives its reason.

use std::{
    path::PathBuf,
    sync::OnceLock,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    thread::sleep,
    time::{Duration, Instant},
};

use sendoff_store::tail;

/// A cancel reaches the batch step, which writes the line, at about the same time as the ranks.
const PATIENCE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(20);
const MOST_BYTES: u64 = 1 << 20;
const PREEMPTION: &str = " DUE TO PREEMPTION ***";

pub(super) struct StepLog {
    log: PathBuf,
    /// What is before this was written while the job lived, or by an earlier attempt.
    start: AtomicU64,
    /// What is before this was written by an earlier attempt.
    attempt_start: u64,
    has_no_reason: OnceLock<bool>,
    is_preempted: OnceLock<bool>,
    is_cancelled: OnceLock<bool>,
}

impl StepLog {
    /// Only a job that has had `restarts` can have an earlier attempt's lines in its log.
    pub fn new(log: PathBuf, restarts: u32) -> Self {
        let length = if restarts > 0 { sendoff_store::files::length(&log).unwrap_or(0) } else { 0 };
        let (has_no_reason, is_preempted, is_cancelled) = Default::default();
        let (start, attempt_start) = (length.into(), length);
        Self { log, start, attempt_start, has_no_reason, is_preempted, is_cancelled }
    }

    pub fn length(&self) -> u64 {
        sendoff_store::files::length(&self.log).unwrap_or(0)
    }

    pub fn skip_to(&self, length: u64) {
        self.start.store(length, SeqCst);
    }

    /// `false` also if nothing is written in time.
    pub fn may_be_a_cancel(&self) -> bool {
        *self
            .has_no_reason
            .get_or_init(|| self.await_answer(self.start.load(SeqCst), has_no_reason))
    }

    /// Slurm 26.05 answers `MPI_Abort` with a SIGTERM to all ranks, which only this tells from a user's.
    pub fn tells_of_a_failed_rank(&self) -> bool {
        self.await_answer(self.attempt_start, has_a_rank_failed)
    }

    /// This does not wait, since most requeues have no such line.
    pub fn tells_of_a_preemption(&self) -> bool {
        let text = tail::last_bytes(&self.log, self.attempt_start..u64::MAX, MOST_BYTES);
        text.is_some_and(|text| text.contains(PREEMPTION))
    }

    /// Whether the job was cancelled before it was requeued. This waits for the line that ends it.
    pub fn tells_of_a_cancel(&self) -> bool {
        *self.is_cancelled.get_or_init(|| self.await_answer(self.attempt_start, is_cancelled))
    }

    /// This waits for the line with which the job is ended, since a job that is taken for cancelled stays down.
    pub fn will_tell_of_a_preemption(&self) -> bool {
        *self.is_preempted.get_or_init(|| self.await_answer(self.attempt_start, is_preempted))
    }

    fn await_answer(&self, start: u64, answer: fn(&str) -> Option<bool>) -> bool {
        let began = Instant::now();
        loop {
            match tail::last_bytes(&self.log, start..u64::MAX, MOST_BYTES)
                .and_then(|text| answer(&text))
            {
                None if began.elapsed() < PATIENCE => sleep(PAUSE.max(began.elapsed() / 4)),
                told => return told == Some(true),
            }
        }
    }
}

fn is_preempted(text: &str) -> Option<bool> {
    has_no_reason(text).map(|_| text.contains(PREEMPTION))
}

/// Whether a script's output shows that Slurm has sent SIGTERM to one of its steps.
pub fn tells_of_a_stopped_step(text: &str) -> bool {
    text.split("*** STEP ")
        .skip(1)
        .any(|rest| rest.lines().next().is_some_and(|it| it.contains(" CANCELLED AT ")))
}

fn is_cancelled(text: &str) -> Option<bool> {
    if text.contains(" DUE TO JOB REQUEUE ***") { Some(false) } else { has_no_reason(text) }
}

fn has_a_rank_failed(text: &str) -> Option<bool> {
    text.contains("*** STEP ").then(|| text.contains(" DUE TO TASK FAILURE ***"))
}

/// Whether the job was ended with no reason given, once that is known.
///
/// Each step writes one line, for its first signal. The notice uses up that of the ranks' step, but
/// does not reach the batch step, whose line begins with JOB.
pub(super) fn has_no_reason(text: &str) -> Option<bool> {
    if text.contains(PREEMPTION) {
        return Some(false);
    }
    let line = text.lines().find_map(|line| line.split_once("*** JOB ")?.1.strip_suffix(" ***"))?;
    // Slurm 26.05 ends a cancel's line with "DUE to SIGNAL Terminated".
    Some(line.contains(" CANCELLED AT ") && !line.contains(" DUE TO "))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn line(step: &str, end: &str) -> String {
        format!("slurmstepd-n3: error: *** {step} ON n3 CANCELLED AT 2030-01-02T03:04:05{end}\n")
    }

    #[test]
    fn only_the_batch_steps_line_can_be_plain() {
        let (notice, preempted) = (line("STEP 7.0", " ***"), " DUE TO PREEMPTION ***");
        for (then, told) in [
            (String::new(), None),
            (line("JOB 7", ""), None),
            (line("JOB 7", " ***"), Some(true)),
            (line("JOB 7", " DUE to SIGNAL Terminated ***"), Some(true)),
            (line("JOB 7", preempted), Some(false)),
            (line("JOB 7", " DUE TO JOB REQUEUE ***"), Some(false)),
            (line("JOB 7", " ***") + &line("STEP 7.1", preempted), Some(false)),
        ] {
            assert_eq!(has_no_reason(&format!("{notice}{then}")), told, "{then}");
        }
    }

    #[test]
    fn an_earlier_attempts_lines_do_not_count() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let earlier = line("JOB 7", " DUE TO PREEMPTION ***");
        fs::write(&log, &earlier).unwrap();
        let step_log = StepLog::new(log.path().into(), 1);
        fs::write(&log, earlier + &line("JOB 7", " ***")).unwrap();
        assert!(step_log.may_be_a_cancel());
    }
}
