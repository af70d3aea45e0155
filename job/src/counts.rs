//! How many items of an array are in each state.

use serde::{Deserialize, Serialize};

use crate::State;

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
}

impl Counts {
    /// The items that have an outcome.
    pub fn finished(&self) -> usize {
        self.completed + self.failed + self.cancelled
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
            _ => &mut self.pending,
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
        by_precedence
            .into_iter()
            .find(|(items, _)| *items > 0)
            .map_or(State::Completed, |(_, state)| state)
    }
}
