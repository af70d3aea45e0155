//! Whether a job, a worker, a packed item or a pool's call runs again after an attempt without a result.

use sendoff_backend::Settings;
use sendoff_store::{Attempt, Cause, Ending, Entry, Failure, RequeueRequest, Result, Submission};

use self::RetrySubject::{Call, Task, Worker};
use super::{StoredJob, UnitView};

/// A task that takes its node or its worker down must not do so for ever.
const MAX_DEATHS: u32 = 5;
/// A call runs alone after its first death, so the later ones are its own doing.
const MAX_CALL_DEATHS: u32 = 2;
/// A task whose every attempt brings a SIGTERM on itself must not run for ever either.
const MAX_SIGNALS: u32 = 20;
/// After so many signals, the task itself may be their cause.
const SUSPICIOUS_SIGNALS: u32 = 5;

/// What is being retried. Each kind has its own limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetrySubject {
    /// A job or an item. After a time limit it runs again only if it can make progress.
    Task { is_resumable: bool },
    /// A packed map's worker, which is replaced after a crash whatever `retries` says.
    Worker,
    /// A pool's call. A stop of its worker counts as a signal, and a death as a node failure.
    Call,
}

/// Counts how the earlier attempts ended.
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
    /// Counts an attempt that ended in this way, and says what follows it.
    pub fn spend(
        &mut self,
        ending: &Ending,
        subject: RetrySubject,
        settings: &Settings,
    ) -> NextStep {
        let most = settings.max_requeues;
        // Preemptions and deaths share `max_requeues`.
        let left_by = |others| most.unwrap_or(u32::MAX).saturating_sub(others);
        let (count, allowed, failure) = match (ending, subject) {
            (Ending::Completed, _) => return NextStep::Finish(None),
            // Trying again could change neither.
            (Ending::Failed(failure @ (Failure::Pruned | Failure::Dependency { .. })), _) => {
                return NextStep::Finish(Some(failure.clone()));
            }
            (Ending::Failed(failure), Task { .. } | Worker)
                if is_chosen_exit(ending, settings).is_some() =>
            {
                (&mut self.chosen_exits, settings.exit_requeues_allowed(), failure.clone())
            }
            (Ending::Failed(failure), Worker) if !matches!(failure, Failure::Launch { .. }) => {
                (&mut self.failures, MAX_DEATHS, failure.clone())
            }
            (Ending::Failed(failure), _) => {
                (&mut self.failures, settings.retries.unwrap_or(0), failure.clone())
            }
            (Ending::Interrupted(cause), _) => match (cause, subject) {
                (Cause::TimeLimit, Task { is_resumable: false }) => {
                    (&mut self.timeouts, 0, Failure::TimedOut)
                }
                (Cause::TimeLimit | Cause::Yielded, _) => {
                    (&mut self.timeouts, settings.timeouts_allowed(), Failure::TimedOut)
                }
                (Cause::NodeFailure, Call) => {
                    let died = MAX_CALL_DEATHS + 1;
                    let message = format!(
                        "{died} workers died while they ran it; it may use more memory than they have"
                    );
                    (&mut self.deaths, MAX_CALL_DEATHS, Failure::Lost { message })
                }
                (_, Call) => (&mut self.signals, most.unwrap_or(MAX_SIGNALS), Failure::Preempted),
                (Cause::NodeFailure, _) => {
                    let allowed = left_by(self.preemptions).min(MAX_DEATHS);
                    (&mut self.deaths, allowed, Failure::NodeFailure)
                }
                (Cause::Preempted, _) => {
                    (&mut self.preemptions, left_by(self.deaths), Failure::Preempted)
                }
                (Cause::Signal, _) => {
                    (&mut self.signals, MAX_SIGNALS, Failure::Signal { signal: 15 })
                }
                (Cause::Cancelled, _) => return NextStep::Finish(Some(Failure::Cancelled)),
                _ => return NextStep::Again,
            },
        };
        *count = count.saturating_add(1);
        if *count <= allowed { NextStep::Again } else { NextStep::Finish(Some(failure)) }
    }

    /// True if the task may be what brings its workers down, so that it should run alone.
    pub fn is_suspect(&self) -> bool {
        self.deaths > 0 || self.signals >= SUSPICIOUS_SIGNALS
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

    /// The setting that is doubled for the attempts that follow one which has ended in this way.
    pub fn growth(
        &self,
        view: &UnitView,
        attempt: u32,
        ending: &Ending,
    ) -> Result<Option<Settings>> {
        if !self.batch(&view.submission.batch)?.options.may_grow() {
            return Ok(None);
        }
        let submission_number = view.unit.read::<Attempt>(attempt)?.submission;
        let submission = match submission_number {
            0 => self.storage.first_submission(view.index)?,
            number => view.unit.read::<Submission>(number)?,
        };
        let then = UnitView { submission, submission_number, ..view.clone() };
        Ok(self.settings(&then)?.growth_after(ending))
    }

    /// The same for the last attempt, while the unit is still under the settings that it ran out of.
    pub fn due_growth(&self, view: &UnitView) -> Result<Option<Settings>> {
        let may_grow = self.batch(&view.submission.batch)?.options.may_grow();
        let Some(last) = view.attempt()?.filter(|_| may_grow) else { return Ok(None) };
        view.ending(last.number)?.map_or(Ok(None), |ending| self.growth(view, last.number, &ending))
    }

    /// What follows if `attempt`, the unit's last, ends in this way.
    pub fn next_step(&self, view: &UnitView, attempt: u32, ending: &Ending) -> Result<NextStep> {
        if let Some(marker) = view.stop_marker().filter(|_| *ending != Ending::Completed) {
            return Ok(NextStep::Finish(Some(marker.into())));
        }
        if self.growth(view, attempt, ending)?.is_some() {
            return Ok(NextStep::Again);
        }
        let (mut settings, mut budget) = (self.settings(view)?, RetryBudget::default());
        let is_resumable = settings.is_resumable() || view.listing.is_resumable();
        let subject = if self.is_packed() { Worker } else { Task { is_resumable } };
        // A worker's items have budgets of their own, so only its attempts without progress count.
        let has_progressed = |attempt| -> Result<bool> {
            Ok(subject == Worker && view.journal(attempt)?.has(&Entry::Progress))
        };
        if has_progressed(attempt)? {
            (settings.max_timeouts, settings.max_requeues) = (Some(1), None);
            return Ok(budget.spend(ending, subject, &settings));
        }
        for earlier in (1..attempt).rev() {
            let Attempt { run, .. } = view.unit.read(earlier)?;
            if run != view.submission.run || has_progressed(earlier)? {
                break;
            }
            // An attempt of which nothing was recorded died with its node.
            let ending = view.ending(earlier)?.unwrap_or(Ending::Interrupted(Cause::NodeFailure));
            if self.growth(view, earlier, &ending)?.is_none() {
                budget.spend(&ending, subject, &settings);
            }
        }
        Ok(budget.spend(ending, subject, &settings))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many attempts a run gets if each ends in the same way, and how it ends; at most 100.
    fn run(ending: Ending, resumable: bool, settings: Settings) -> (u32, Option<Failure>) {
        run_as(RetrySubject::Task { is_resumable: resumable }, ending, settings)
    }

    fn run_as(subject: RetrySubject, ending: Ending, settings: Settings) -> (u32, Option<Failure>) {
        let mut budget = RetryBudget::default();
        for attempt in 1..100 {
            if let NextStep::Finish(failure) = budget.spend(&ending, subject, &settings) {
                return (attempt, failure);
            }
        }
        (100, None)
    }

    #[test]
    fn a_call_has_the_limits_of_a_pool() {
        let (plain, stop) = (Settings::default, Ending::Interrupted);
        let run = |ending, settings| run_as(RetrySubject::Call, ending, settings);
        assert_eq!(run(stop(Cause::TimeLimit), plain()), (4, Some(Failure::TimedOut)));
        assert_eq!(run(stop(Cause::Signal), plain()), (21, Some(Failure::Preempted)));

        let limited = || Settings { max_requeues: Some(1), hold_on_exit: Some(vec![1]), ..plain() };
        assert_eq!(run(stop(Cause::Signal), limited()), (2, Some(Failure::Preempted)));
        assert_eq!(run(stop(Cause::NodeFailure), limited()).0, 3);
        assert_eq!(run(Ending::Failed(Failure::Exit { code: 1 }), limited()).0, 1);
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
