//! One unit's events. They are ordered by the numbers of its records, and not by any clock.

use std::collections::VecDeque;

use jiff::Timestamp;
use sendoff_backend::{HELD_BY_USER, Settings};
use sendoff_store::{Attempt, Cause, Ending, Entry, FinalState, Hold, Outcome, Replay, Result};

use crate::{
    Event,
    EventKind::{self, Checkpoint, Finish, Interrupt, Release, Requeue, Start},
    State, StoredJob, UnitView,
};

const UNSEEN_REQUEUE: &str = "the scheduler requeued it before its task began";
const REPLAY: &str = "the scheduler requeued it after its outcome, so its task is not run again";

pub(super) fn waiting(is_held: bool) -> State {
    if is_held { State::Held } else { State::Pending }
}

fn explain_growth(growth: &Settings) -> String {
    match (growth.memory, growth.memory_per_cpu, growth.timeout) {
        (Some(amount), ..) => format!("it ran out of memory, and tries again with {amount}"),
        (_, Some(each), _) => format!("it ran out of memory, and tries again with {each} per CPU"),
        (.., Some(limit)) => format!("it reached its time limit, and tries again with {limit}"),
        _ => String::new(),
    }
}

pub(super) struct UnitEvent {
    pub event: Event,
    /// True if it was done to this item, and not to its array.
    pub is_alone: bool,
}

pub(super) struct UnitHistory<'a> {
    job: &'a StoredJob,
    view: &'a UnitView,
    events: VecDeque<UnitEvent>,
    /// The next event has the same job, run and attempt.
    last: Event,
    /// How many of the scheduler's requeues have an event, under this submission.
    restarts: u32,
}

impl<'a> UnitHistory<'a> {
    /// The unit's events after the first, `queue`.
    pub fn read(
        job: &'a StoredJob,
        view: &'a UnitView,
        queue: Event,
    ) -> Result<VecDeque<UnitEvent>> {
        let submissions = [vec![job.storage.first_submission(view.index)?], view.all()?].concat();
        let (holds, attempts) = (view.all::<Hold>()?, view.all::<Attempt>()?);
        let replays = view.all::<Replay>()?;
        let mut history = Self { job, view, events: VecDeque::new(), last: queue, restarts: 0 };
        for (number, submission) in (0..).zip(&submissions) {
            let is_held = |name| job.batch(name).map(|batch| batch.options.is_held());
            history.restarts = 0;
            if std::mem::replace(&mut history.last.run, submission.run) != submission.run {
                let state = waiting(is_held(&submission.batch)?);
                history.add(Requeue, submission.time, state, "restarted");
            }
            let holds_after =
                |attempt| holds.iter().filter(move |hold| hold.is_of(number, attempt));
            holds_after(history.last.attempt).for_each(|hold| history.hold(hold));

            let next =
                submissions.get(number as usize + 1).filter(|next| next.run == submission.run);
            let resubmitted = next.map(|next| is_held(&next.batch).map(|held| (next.time, held)));
            let resubmitted = resubmitted.transpose()?;
            let mut own = attempts.iter().filter(|attempt| attempt.submission == number).peekable();
            let mut cause = None;
            while let Some(attempt) = own.next() {
                let waited = holds_after(attempt.number).next().map(|hold| hold.time);
                let next_start =
                    waited.or(own.peek().map(|next| next.time)).map(|time| (time, false));
                cause = history.attempt(attempt, next_start.or(resubmitted))?;
                holds_after(attempt.number).for_each(|hold| history.hold(hold));
            }
            if next.is_none() && view.listing.has::<Outcome>(submission.run) {
                history.outcome(&view.unit.read(submission.run)?, cause);
                for replay in replays.iter().filter(|replay| replay.run == submission.run) {
                    for event in [Requeue, Start, Finish] {
                        history.add(event, replay.time, history.last.state, REPLAY);
                    }
                }
            }
        }
        Ok(history.events)
    }

    /// Appends an event. An empty `why` stands for none.
    fn add(
        &mut self,
        event: EventKind,
        time: Timestamp,
        state: State,
        why: &str,
    ) -> &mut UnitEvent {
        let reason = (!why.is_empty()).then(|| why.to_owned());
        self.last = Event { event, time: time.into(), state, reason, ..self.last.clone() };
        self.events.push_back(UnitEvent { event: self.last.clone(), is_alone: false });
        let at = self.events.len() - 1;
        &mut self.events[at]
    }

    /// Adds requeues that no attempt saw, as after a node's prolog has failed.
    fn catch_up(&mut self, restarts: u32, time: Timestamp, state: State, reason: &str) {
        if restarts > self.restarts {
            self.imply_release(time);
            self.add(Requeue, time, state, reason);
            self.restarts = restarts;
        }
    }

    /// What has started was released, even if nobody saw that.
    fn imply_release(&mut self, time: Timestamp) {
        if self.last.state == State::Held {
            self.add(Release, time, State::Pending, "");
        }
    }

    fn hold(&mut self, hold: &Hold) {
        let (state, reason) = (waiting(hold.held), hold.reason.as_deref().filter(|_| hold.held));
        let restarts = hold.restarts.unwrap_or(0);
        self.catch_up(restarts, hold.time, state, reason.unwrap_or(UNSEEN_REQUEUE));
        if self.last.state != state {
            let (event, reason) = match hold.held {
                true => (EventKind::Hold, reason.unwrap_or(HELD_BY_USER)),
                false => (Release, ""),
            };
            self.add(event, hold.time, state, reason).is_alone = hold.is_alone;
        }
    }

    fn outcome(&mut self, outcome: &Outcome, cause: Option<Cause>) {
        let state = FinalState::of(outcome.failure.as_ref()).into();
        let reason = outcome.failure.as_ref().map(ToString::to_string).unwrap_or_default();
        let is_alone = self.view.listing.was_cancelled_alone(self.last.run);
        let added = self.add(Finish, outcome.time, state, &reason);
        (added.event.cause, added.is_alone) = (cause, is_alone);
    }

    /// True for a worker that started just as its map was done. It was stopped, but nobody cancelled it.
    fn was_dismissed(&self, attempt: &Attempt) -> Result<bool> {
        if !self.view.listing.has::<Outcome>(attempt.run) {
            return Ok(false);
        }
        let outcome: Outcome = self.view.unit.read(attempt.run)?;
        Ok(outcome.failure.is_none() && outcome.attempt < Some(attempt.number))
    }

    /// Adds an attempt's events, and gives what interrupted it if it was not requeued.
    ///
    /// `next_start` is when the run was next known to wait or to start, and whether it was held.
    fn attempt(
        &mut self,
        attempt: &Attempt,
        next_start: Option<(Timestamp, bool)>,
    ) -> Result<Option<Cause>> {
        self.catch_up(attempt.restarts, attempt.time, State::Pending, UNSEEN_REQUEUE);
        self.imply_release(attempt.time);
        (self.last.attempt, self.restarts) = (attempt.number, attempt.restarts.saturating_add(1));
        self.add(Start, attempt.time, State::Running, "");
        let journal = self.view.journal(attempt.number)?;
        for line in &journal.0 {
            match line.entry {
                Entry::Checkpoint => _ = self.add(Checkpoint, line.time, State::Running, ""),
                Entry::Interrupt { cause: Cause::Cancelled } if self.was_dismissed(attempt)? => {}
                Entry::Interrupt { cause } => {
                    let added = self.add(Interrupt, line.time, State::Running, &cause.to_string());
                    added.event.cause = Some(cause);
                }
                _ => {}
            }
        }
        // A supervisor may requeue first, and its task save afterwards.
        let is_over = journal.end().is_some() || next_start.is_some();
        let Some((requeued, is_held)) = journal.requeue().filter(|_| is_over).or(next_start) else {
            return Ok(journal.last_cause());
        };
        let ending = self.view.ending(attempt.number)?;
        let ending = ending.unwrap_or(Ending::Interrupted(Cause::NodeFailure));
        let growth = self.job.growth(self.view, attempt.number, &ending)?;
        let (state, reason, cause) = match ending {
            Ending::Interrupted(cause) => (State::Pending, cause.to_string(), Some(cause)),
            Ending::Failed(failure) => (State::Failed, failure.to_string(), None),
            Ending::Completed => return Ok(journal.last_cause()),
        };
        let reason = growth.map_or(reason, |growth| explain_growth(&growth));
        let ended = journal.end().map_or(requeued, |(time, ..)| time);
        self.add(Finish, ended, state, &reason).event.cause = cause;
        self.add(Requeue, requeued.max(ended), waiting(is_held), &reason).event.cause = cause;
        Ok(None)
    }
}
