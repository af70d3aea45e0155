//! A job's state, from the folder first and the scheduler second, and the counts of an array's states.

use std::fmt;

use sendoff_backend::{Phase, Report, Status};
use sendoff_store::FinalState;
use serde::{Deserialize, Serialize};

/// Where a job is in its life. The scheduler's own words are in `Job::info`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// The task has not started, or waits to start again.
    Pending,
    /// It will not start until it is released.
    Held,
    /// The task has started.
    Running,
    /// The scheduler has paused it.
    Suspended,
    /// It has a result.
    Completed,
    /// It ended without a result.
    Failed,
    /// It was cancelled.
    Cancelled,
    /// It was given up for good, which fails nothing that depends on it.
    Pruned,
}

impl State {
    /// Whether the run has ended. Only a restart leaves such a state.
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Cancelled | Self::Pruned)
    }

    /// Whether an item in this state counts as pruned, if it has the marker.
    pub(crate) fn may_be_pruned(self) -> bool {
        matches!(self, Self::Failed | Self::Cancelled)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[doc(hidden)]
impl From<FinalState> for State {
    fn from(final_state: FinalState) -> Self {
        match final_state {
            FinalState::Completed => Self::Completed,
            FinalState::Failed => Self::Failed,
            FinalState::Cancelled => Self::Cancelled,
            FinalState::Pruned => Self::Pruned,
        }
    }
}

/// How many of an array's items are in each [`State`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counts {
    /// Those that wait to start.
    pub pending: usize,
    /// Those that will not start until they are released.
    pub held: usize,
    /// Those that have started.
    pub running: usize,
    /// Those that the scheduler has paused.
    pub suspended: usize,
    /// Those that have a result.
    pub completed: usize,
    /// Those that ended without one.
    pub failed: usize,
    /// Those that were cancelled.
    pub cancelled: usize,
    /// Those that were pruned.
    #[serde(default)]
    pub pruned: usize,
}

impl Counts {
    /// The items that have an outcome.
    pub fn finished(&self) -> usize {
        self.completed + self.failed + self.cancelled + self.pruned
    }

    /// All items.
    pub fn total(&self) -> usize {
        self.finished() + self.pending + self.held + self.running + self.suspended
    }

    pub(crate) fn add(&mut self, state: State, items: usize) {
        *match state {
            State::Held => &mut self.held,
            State::Running => &mut self.running,
            State::Suspended => &mut self.suspended,
            State::Completed => &mut self.completed,
            State::Failed => &mut self.failed,
            State::Cancelled => &mut self.cancelled,
            State::Pruned => &mut self.pruned,
            State::Pending => &mut self.pending,
        } += items;
    }

    /// The state of the whole.
    pub(crate) fn state(&self) -> State {
        let by_precedence = [
            (self.running, State::Running),
            (self.suspended, State::Suspended),
            (self.pending, State::Pending),
            (self.held, State::Held),
            (self.failed, State::Failed),
            (self.cancelled, State::Cancelled),
        ];
        let first = by_precedence.into_iter().find(|(items, _)| *items > 0);
        first.map_or(State::Completed, |(_, state)| state)
    }
}

/// The state of a unit without an outcome. `started` has the scheduler's count of restarts when an
/// attempt began that has not been seen to leave; the scheduler's status may be older than that.
pub(crate) fn derive(started: Option<u32>, status: Option<&Status>, was_held: bool) -> State {
    let is_newer = |status: &Status| started.is_none_or(|started| status.restarts > Some(started));
    match (started, status.map(|status| status.phase), status.is_some_and(is_newer)) {
        (_, Some(Phase::Suspended), _) => State::Suspended,
        (_, Some(Phase::Held), true) => State::Held,
        (_, Some(Phase::Pending), true) => State::Pending,
        (Some(_), ..) => State::Running,
        (None, None, _) if was_held => State::Held,
        (None, ..) => State::Pending,
    }
}

pub(crate) fn status_in(report: &Report) -> Option<&Status> {
    if let Report::Known(status) = report { Some(status) } else { None }
}

/// True if the scheduler says that the job has ended, or no longer knows it.
pub(crate) fn has_left_queue(report: &Report) -> bool {
    matches!(report, Report::Gone | Report::Known(Status { phase: Phase::Ended(_), .. }))
}

#[cfg(test)]
mod tests {
    use sendoff_backend::End;
    use sendoff_testing::{cases, pick};

    use super::*;

    #[test]
    fn the_folder_outranks_an_older_listing() {
        let table = [
            (None, None, false, State::Pending),
            (None, None, true, State::Held),
            (None, Some((Phase::Held, 0)), false, State::Held),
            (None, Some((Phase::Pending, 0)), true, State::Pending),
            (None, Some((Phase::Active, 0)), true, State::Pending),
            (Some(0), None, false, State::Running),
            (Some(0), Some((Phase::Held, 0)), false, State::Running),
            (Some(1), Some((Phase::Pending, 1)), false, State::Running),
            (Some(0), Some((Phase::Pending, 1)), false, State::Pending),
            (Some(0), Some((Phase::Held, 1)), false, State::Held),
            (Some(0), Some((Phase::Suspended, 0)), false, State::Suspended),
        ];
        for (started, said, was_held, expected) in table {
            let status = said.map(|(phase, n)| Status {
                phase,
                state: String::new(),
                reason: None,
                restarts: Some(n),
            });
            assert_eq!(
                derive(started, status.as_ref(), was_held),
                expected,
                "{started:?} {said:?}"
            );
        }
    }

    #[test]
    fn only_the_folder_ends_a_job_or_calls_it_running() {
        let ends =
            [End::Exited(0), End::Exited(1), End::Cancelled, End::Preempted].map(Phase::Ended);
        let phases =
            [&[Phase::Pending, Phase::Held, Phase::Active, Phase::Suspended], &ends[..]].concat();
        cases(2000, |random| {
            let counts = [None, Some(0), Some(1), Some(u32::MAX)];
            let (started, restarts, was_held) =
                (pick(random, &counts), pick(random, &counts), random.bool());
            let status = Status {
                phase: pick(random, &phases),
                state: String::new(),
                reason: None,
                restarts,
            };
            let (state, unheard) =
                (derive(started, Some(&status), was_held), derive(started, None, was_held));
            assert!(!state.is_finished() && !unheard.is_finished());
            assert!(state != State::Running || started.is_some());
            assert_eq!(unheard == State::Running, started.is_some());
            // A listing from before the attempt began cannot put it back in the queue.
            if started.is_some() && restarts <= started && status.phase != Phase::Suspended {
                assert_eq!(state, State::Running);
            }
        });
    }
}
