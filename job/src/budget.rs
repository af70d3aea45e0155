//! Whether a run goes on after an attempt that gave no result.

use sendoff_backend::Settings;
use sendoff_store::{
    Cause, Failure, Result,
    journal::{Ending, Entry},
    packed::FailedAttempt,
    unit::{Attempt, RequeueRequest},
};

use super::{StoredJob, UnitView};

/// A task that takes its node or its worker down must not do so for ever.
const MAX_UNEXPLAINED_DEATHS: u32 = 5;
/// Nor may one whose every attempt brings a SIGTERM on itself.
const MAX_UNEXPLAINED_SIGNALS: u32 = 20;

/// How a run's earlier attempts ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RetryBudget {
    timeouts: u32,
    preemptions: u32,
    deaths: u32,
    signals: u32,
    failures: u32,
    chosen_exits: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NextStep {
    Again,
    /// `None` if the run completed.
    Finish(Option<Failure>),
}

impl RetryBudget {
    /// An attempt of which nothing was recorded died with its node.
    fn add(&mut self, ending: Option<&Ending>, settings: &Settings) {
        match ending {
            Some(ending) if is_chosen_exit(ending, settings).is_some() => self.chosen_exits += 1,
            Some(Ending::Failed(_)) => self.failures += 1,
            Some(Ending::Interrupted(Cause::TimeLimit | Cause::Yielded)) => self.timeouts += 1,
            Some(Ending::Interrupted(Cause::Preempted)) => self.preemptions += 1,
            Some(Ending::Interrupted(Cause::NodeFailure)) | None => self.deaths += 1,
            Some(Ending::Interrupted(Cause::Signal)) => self.signals += 1,
            Some(_) => {}
        }
    }

    pub fn of_item(failed_attempts: &[FailedAttempt], settings: &Settings) -> Self {
        let mut spent = Self::default();
        failed_attempts
            .iter()
            .for_each(|failed_attempt| spent.add(Some(&failed_attempt.into()), settings));
        spent
    }

    pub fn next(self, ending: &Ending, resumable: bool, settings: &Settings) -> NextStep {
        let may_requeue =
            settings.max_requeues.is_none_or(|most| self.preemptions + self.deaths < most);
        let (again, failure) = match ending {
            Ending::Completed => return NextStep::Finish(None),
            Ending::Failed(failure) if is_chosen_exit(ending, settings).is_some() => {
                (self.chosen_exits < settings.exit_requeues_allowed(), failure.clone())
            }
            Ending::Failed(failure) => {
                (self.failures < settings.retries.unwrap_or(0), failure.clone())
            }
            Ending::Interrupted(Cause::Cancelled) => (false, Failure::Cancelled),
            Ending::Interrupted(cause @ (Cause::TimeLimit | Cause::Yielded)) => {
                let can_go_on = resumable || *cause == Cause::Yielded;
                (can_go_on && self.timeouts < settings.timeouts_allowed(), Failure::TimedOut)
            }
            Ending::Interrupted(Cause::Preempted) => (may_requeue, Failure::Preempted),
            Ending::Interrupted(Cause::NodeFailure) => {
                (may_requeue && self.deaths < MAX_UNEXPLAINED_DEATHS, Failure::NodeFailure)
            }
            Ending::Interrupted(Cause::Signal) => {
                (self.signals < MAX_UNEXPLAINED_SIGNALS, Failure::Signal { signal: 15 })
            }
            Ending::Interrupted(_) => return NextStep::Again,
        };
        if again { NextStep::Again } else { NextStep::Finish(Some(failure)) }
    }
}

/// `Some` if the user chose to have the job requeued after this ending; `Some(true)` if held too.
fn is_chosen_exit(ending: &Ending, settings: &Settings) -> Option<bool> {
    match ending {
        Ending::Failed(Failure::Exit { code }) => settings.requeue_after_exit(*code),
        _ => None,
    }
}

impl StoredJob {
    /// Whether the unit is held when it is queued again after its last attempt.
    pub fn is_to_be_held(&self, view: &UnitView) -> Result<bool> {
        let Some(Attempt { number, .. }) = view.attempt()? else { return Ok(false) };
        if view.listing.has::<RequeueRequest>(number)
            && view.unit.read::<RequeueRequest>(number)?.hold
        {
            return Ok(true);
        }
        let settings = self.settings(view)?;
        Ok(view.ending(number)?.and_then(|ending| is_chosen_exit(&ending, &settings)) == Some(true))
    }

    /// What follows if `attempt`, the unit's last, ends in this way.
    pub fn next_step(&self, view: &UnitView, attempt: u32, ending: &Ending) -> Result<NextStep> {
        if let Some(marker) = view.stop_marker().filter(|_| *ending != Ending::Completed) {
            return Ok(NextStep::Finish(Some(marker.into())));
        }
        // A worker's items have budgets of their own, so it is only charged for attempts in vain.
        let has_progressed = |attempt| {
            Result::<_>::Ok(self.is_packed() && view.journal(attempt)?.has(&Entry::Progress))
        };
        let mut settings = self.settings(view)?;
        let mut spent = RetryBudget::default();
        if has_progressed(attempt)? {
            (settings.max_timeouts, settings.max_requeues) = (Some(1), None);
        } else {
            for earlier in (1..attempt).rev() {
                if view.unit.read::<Attempt>(earlier)?.run != view.submission.run
                    || has_progressed(earlier)?
                {
                    break;
                }
                spent.add(view.ending(earlier)?.as_ref(), &settings);
            }
        }
        if self.is_packed() && !matches!(ending, Ending::Failed(Failure::Launch { .. })) {
            settings.retries = Some(MAX_UNEXPLAINED_DEATHS);
        }
        let resumable = self.is_packed() || settings.is_resumable() || view.listing.is_resumable();
        Ok(spent.next(ending, resumable, &settings))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many attempts a run gets if each ends in the same way, and how it ends; at most 100.
    fn run(ending: Ending, resumable: bool, settings: Settings) -> (u32, Option<Failure>) {
        let mut spent = RetryBudget::default();
        for attempt in 1..100 {
            match spent.next(&ending, resumable, &settings) {
                NextStep::Again => spent.add(Some(&ending), &settings),
                NextStep::Finish(failure) => return (attempt, failure),
            }
        }
        (100, None)
    }

    #[test]
    fn each_way_to_end_has_its_own_budget() {
        let (plain, stop) = (Settings::default, Ending::Interrupted);
        let exit = Failure::Exit { code: 1 };
        assert_eq!(run(stop(Cause::TimeLimit), true, plain()), (4, Some(Failure::TimedOut)));
        assert_eq!(run(stop(Cause::TimeLimit), false, plain()), (1, Some(Failure::TimedOut)));
        assert_eq!(run(stop(Cause::Yielded), false, plain()), (4, Some(Failure::TimedOut)));
        assert_eq!(run(stop(Cause::Cancelled), true, plain()), (1, Some(Failure::Cancelled)));
        assert_eq!(run(stop(Cause::Preempted), false, plain()), (100, None));
        assert_eq!(run(stop(Cause::Requeued), false, plain()), (100, None));
        assert_eq!(run(stop(Cause::NodeFailure), true, plain()), (6, Some(Failure::NodeFailure)));
        let terminated = Some(Failure::Signal { signal: 15 });
        assert_eq!(run(stop(Cause::Signal), true, plain()), (21, terminated));
        assert_eq!(run(Ending::Failed(exit.clone()), true, plain()), (1, Some(exit.clone())));

        let chosen = || Settings { hold_on_exit: Some(vec![1]), retries: Some(50), ..plain() };
        assert_eq!(run(Ending::Failed(exit.clone()), false, chosen()), (11, Some(exit.clone())));

        let limited = || Settings { retries: Some(2), max_requeues: Some(1), ..plain() };
        assert_eq!(run(Ending::Failed(exit.clone()), false, limited()), (3, Some(exit)));
        assert_eq!(run(stop(Cause::Preempted), true, limited()), (2, Some(Failure::Preempted)));
        assert_eq!(run(stop(Cause::Cancelled), true, limited()), (1, Some(Failure::Cancelled)));
    }
}
