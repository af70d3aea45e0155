//! A job's events, derived from its records. Each record is written once, so no event is doubled.

use jiff::Timestamp;
use sendoff_runner::job::{View, observe};
use sendoff_store::{
    journal::{Ending, Entry},
    packed::Verdict,
    unit::{Attempt, Hold, Outcome, Ticket},
};

use super::{Core, status::attempts};
use crate::{Cause, Event, EventKind, Result, State};

fn waiting(is_held: bool) -> State {
    if is_held { State::Held } else { State::Pending }
}

/// One unit's events. They are in order by their place in its life, not by any clock.
struct Story {
    events: Vec<Event>,
    /// The fields that the next event has too.
    template: Event,
}

impl Story {
    fn add(
        &mut self,
        event: EventKind,
        time: Timestamp,
        state: State,
        reason: Option<String>,
        cause: Option<Cause>,
    ) {
        self.events.push(Event {
            event,
            time: time.into(),
            state,
            reason,
            cause,
            ..self.template.clone()
        });
    }

    fn holds(&mut self, holds: &[Hold], ticket: u32) {
        let attempt = self.template.attempt;
        for hold in
            holds.iter().filter(|hold| (hold.ticket, hold.after_attempt) == (ticket, attempt))
        {
            let event = if hold.held { EventKind::Hold } else { EventKind::Release };
            self.add(
                event,
                hold.time,
                waiting(hold.held),
                hold.reason.clone().filter(|_| hold.held),
                None,
            );
        }
    }

    fn outcome(&mut self, outcome: &Outcome, cause: Option<Cause>) {
        let state = Verdict::of(outcome.failure.as_ref()).into();
        self.add(
            EventKind::Finish,
            outcome.time,
            state,
            outcome.failure.as_ref().map(ToString::to_string),
            cause,
        );
    }

    /// Tells an attempt. `successor` is when the run was next queued or started, if it was.
    fn attempt(
        &mut self,
        view: &View,
        attempt: &Attempt,
        successor: Option<Timestamp>,
    ) -> Result<bool> {
        self.template.attempt = attempt.number;
        self.add(EventKind::Start, attempt.time, State::Running, None, None);
        let journal = view.journal(attempt.number)?;
        for line in &journal.0 {
            match line.entry {
                Entry::Checkpoint => {
                    self.add(EventKind::Checkpoint, line.time, State::Running, None, None)
                }
                Entry::Interrupt { cause } => {
                    self.add(
                        EventKind::Interrupt,
                        line.time,
                        State::Running,
                        Some(cause.to_string()),
                        Some(cause),
                    );
                }
                _ => {}
            }
        }
        let ending = view.ending(attempt.number)?;
        let requeue = journal
            .requeue()
            .filter(|_| journal.end().is_some())
            .or(successor.map(|time| (time, false)));
        let Some((requeued, is_held)) = requeue.filter(|_| ending != Some(Ending::Completed))
        else {
            return Ok(false);
        };
        let (state, reason, cause) = match ending.unwrap_or(Ending::Interrupted(Cause::NodeFailure))
        {
            Ending::Interrupted(cause) => (State::Pending, cause.to_string(), Some(cause)),
            Ending::Failed(failure) => (State::Failed, failure.to_string(), None),
            Ending::Completed => return Ok(false),
        };
        let ended = journal.end().map_or(requeued, |(time, ..)| time);
        self.add(EventKind::Finish, ended, state, Some(reason.clone()), cause);
        self.add(EventKind::Requeue, requeued.max(ended), waiting(is_held), Some(reason), cause);
        Ok(true)
    }
}

impl Core {
    pub fn events(&self, item: Option<u64>) -> Result<Vec<Event>> {
        let spec = self.spec();
        let queue = Event {
            event: EventKind::Queue,
            job: spec.id,
            worker: None,
            time: spec.submitted.into(),
            run: 1,
            attempt: 0,
            state: waiting(spec.options.is_held()),
            reason: None,
            cause: None,
        };
        let units: Vec<u64> = match item {
            Some(item) => self.unit_of(item)?.into_iter().collect(),
            None => (0..self.job.unit_count()?).collect(),
        };
        let mut dated = Vec::new();
        for seen in observe(units.into_iter().map(|unit| (&*self.job, unit)), false)? {
            let (index, is_packed) = (seen.view.index, self.job.is_packed());
            let job = if is_packed { spec.id } else { self.job.item_id(index) };
            let template = Event { job, worker: is_packed.then_some(index), ..queue.clone() };
            // Units are merged by time, and a clock that is behind must not reorder a unit's own events.
            let mut latest = queue.time;
            for event in self.story(&seen.view, template)? {
                latest = latest.max(event.time);
                dated.push((latest, event));
            }
        }
        dated.sort_by_key(|(time, _)| *time);
        Ok(std::iter::once(queue).chain(dated.into_iter().map(|(_, event)| event)).collect())
    }

    fn story(&self, view: &View, template: Event) -> Result<Vec<Event>> {
        let mut tickets = vec![self.job.first_ticket(view.index)?];
        for number in 1..=view.ticket_number {
            tickets.push(view.unit.read::<Ticket>(number)?);
        }
        let holds: Vec<Hold> = (1..=view.listing.last::<Hold>())
            .map(|number| view.unit.read(number))
            .collect::<Result<_>>()?;
        let attempts = attempts(view)?;
        let mut story = Story { events: Vec::new(), template };
        for (number, ticket) in (0..).zip(&tickets) {
            if std::mem::replace(&mut story.template.run, ticket.run) != ticket.run {
                let state = waiting(self.job.batch(&ticket.batch)?.options.is_held());
                story.add(EventKind::Requeue, ticket.time, state, Some("restarted".into()), None);
            }
            story.holds(&holds, number);
            let next_ticket =
                tickets.get(number as usize + 1).filter(|next| next.run == ticket.run);
            let own: Vec<&Attempt> =
                attempts.iter().filter(|attempt| attempt.ticket == number).collect();
            let mut cause = None;
            for (at, attempt) in own.iter().enumerate() {
                let successor =
                    own.get(at + 1).map(|next| next.time).or(next_ticket.map(|next| next.time));
                let was_requeued = story.attempt(view, attempt, successor)?;
                cause = view.journal(attempt.number)?.last_cause().filter(|_| !was_requeued);
                story.holds(&holds, number);
            }
            if next_ticket.is_none() && view.listing.has::<Outcome>(ticket.run) {
                story.outcome(&view.unit.read(ticket.run)?, cause);
            }
        }
        Ok(story.events)
    }
}
