//! What to do about a unit without an outcome, as a pure function of what is known of it.

use std::{path::PathBuf, time::Duration};

use sendoff_backend::End;
use sendoff_store::{Cause, Ending, Failure, FirstSeen, StopMarker, files::VISIBILITY_GRACE};

/// What the folder and the scheduler say of a unit.
#[derive(Clone, Debug)]
pub(super) enum UnitFacts {
    /// The scheduler has not accepted its latest submission.
    Unsent {
        stop: Option<StopMarker>,
        is_underway: bool,
    },
    /// Its scheduler job is pending or held.
    Waiting {
        stop: Option<StopMarker>,
        deadline: Option<PendingLimit>,
        has_hold_changed: bool,
    },
    /// Its scheduler job is running, or the scheduler has not said.
    Alive {
        has_hold_changed: bool,
    },
    Ended(EndedJob),
}

/// The `max_pending` of a run that has not begun.
#[derive(Clone, Copy, Debug)]
pub(super) struct PendingLimit {
    pub limit: Duration,
    /// `None` if this host has not started to count.
    pub waited: Option<Duration>,
}

/// A scheduler job that has ended without committing an outcome.
#[derive(Clone, Debug, Default)]
pub(super) struct EndedJob {
    /// `None` if the scheduler has forgotten the job.
    pub end: Option<End>,
    /// The end that the scheduler showed before it forgot the job.
    pub seen_end: Option<End>,
    pub reason: Option<String>,
    pub stop: Option<StopMarker>,
    pub attempt: Option<LastAttempt>,
    /// Whether another host's files may take a while to show in a listing here.
    pub may_lag: bool,
    /// How long ago this host first saw that it had ended, if it has.
    pub ended_for: Option<Duration>,
    pub log_path: PathBuf,
    /// The end of the scheduler's log; `None` if there is no such file.
    pub log: Option<String>,
    /// True if the log says that the scheduler failed to start the ranks.
    pub is_launch_failure: bool,
    /// False if too many submissions in a row have ended without an attempt.
    pub may_launch_again: bool,
}

/// The last attempt of an [`EndedJob`].
#[derive(Clone, Debug, Default)]
pub(super) struct LastAttempt {
    /// How it ended, as far as its supervisor knew.
    pub recorded: Option<Ending>,
    pub has_results: bool,
    pub was_requeued: bool,
    /// Its supervisor saw the scheduler end the job for good, and not for a cancel.
    pub is_stranded: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum UnitAction {
    Nothing,
    /// Send what is left of the unit's batch, if its submitter has stopped.
    TakeOver,
    /// Write down when this host first saw the unit like this, to count from then.
    StartClock(FirstSeen),
    /// Take it out of the queue for good.
    Stop(StopMarker),
    /// Add a hold, a release or a requeue to its history.
    RecordHold,
    /// Give the run this outcome; `None` if it completed.
    Commit(Option<Failure>),
    /// Queue it as a new scheduler job, which costs the run nothing.
    Resubmit {
        hold: bool,
    },
    /// Record that the attempt ended like this, and let the retry budget decide whether the run goes on.
    EndAttempt {
        ending: Ending,
        hold: bool,
    },
}

pub(super) fn decide(facts: UnitFacts) -> UnitAction {
    use {UnitAction::*, UnitFacts::*};
    match facts {
        Unsent { stop: Some(stop), is_underway: false } => Commit(Some(stop.into())),
        Unsent { .. } => TakeOver,
        Waiting { stop: Some(stop), .. } => Stop(stop),
        Waiting { deadline: Some(PendingLimit { waited: None, .. }), .. } => {
            StartClock(FirstSeen::Pending)
        }
        Waiting { deadline: Some(it), .. } if it.waited >= Some(it.limit) => {
            Stop(StopMarker::PendingTooLong)
        }
        Waiting { has_hold_changed: true, .. } | Alive { has_hold_changed: true } => RecordHold,
        Waiting { .. } | Alive { .. } => Nothing,
        Ended(job) => finalize(job),
    }
}

/// Gives a unit whose scheduler job has ended an outcome, or a successor.
fn finalize(mut job: EndedJob) -> UnitAction {
    use UnitAction::*;
    if job.attempt.as_ref().is_some_and(|attempt| attempt.has_results) {
        return Commit(None);
    }
    if job.end.is_none() && job.attempt.as_ref().is_some_and(|attempt| attempt.is_stranded) {
        // The scheduler has forgotten why, and the attempt's own record has the cause.
        job.end = Some(End::Exited(1));
    }
    // A job that was cancelled before it started has written nothing that could still appear, and
    // neither has one whose program could not be run.
    let never_ran = matches!(job.end, Some(End::Exited(13 | 126)))
        && job.log.as_ref().is_some_and(|log| !log.is_empty());
    if job.may_lag && (job.attempt.is_some() || job.end != Some(End::Cancelled) && !never_ran) {
        match job.ended_for {
            None => return StartClock(FirstSeen::Ended),
            Some(ended_for) if ended_for < VISIBILITY_GRACE => return Nothing,
            Some(_) => {}
        }
    }
    let seen_end = job.seen_end.filter(|_| job.end.is_none());
    if let Some(failure) = seen_end.and_then(|end| failure_by(end, job.clone())) {
        return Commit(Some(failure));
    }
    if job.is_launch_failure && job.may_launch_again && matches!(job.end, Some(End::Exited(_))) {
        job.end = Some(End::NodeFailure);
    }
    // After a requeue, these ends are those of a later start that never began an attempt.
    let may_be_a_later_start =
        matches!(job.end, Some(End::Exited(_) | End::NeverStarted | End::OutOfMemory));
    let hold = job.end == Some(End::Requeued { hold: true });
    match (job.stop, job.attempt.take(), &job.reason) {
        (Some(stop), ..) => Commit(Some(stop.into())),
        (_, Some(attempt), _) if !(attempt.was_requeued && may_be_a_later_start) => {
            match diagnose(attempt.recorded, job.end) {
                Ok(ending) => EndAttempt { ending, hold },
                Err(failure) => Commit(Some(failure)),
            }
        }
        (_, None, Some(reason)) if job.end == Some(End::NeverStarted) => {
            let message = format!("the scheduler gave up on starting it: {reason}");
            Commit(Some(Failure::Launch { message }))
        }
        _ => failure_before_attempt(job).map_or(Resubmit { hold }, |failure| Commit(Some(failure))),
    }
}

/// The failure that an end which was seen earlier explains. The run does not go on by such an end,
/// since someone may have requeued the job after it, and then cancelled it.
fn failure_by(end: End, job: EndedJob) -> Option<Failure> {
    match finalize(EndedJob { end: Some(end), may_launch_again: false, ..job }) {
        UnitAction::Commit(failure) => failure,
        UnitAction::EndAttempt { ending: Ending::Failed(failure), .. } => Some(failure),
        UnitAction::EndAttempt { ending: Ending::Interrupted(Cause::TimeLimit), .. } => {
            Some(Failure::TimedOut)
        }
        _ => None,
    }
}

/// How an attempt ended, or the run's failure if the run must not go on.
fn diagnose(recorded: Option<Ending>, end: Option<End>) -> Result<Ending, Failure> {
    let lost = |message: &str| Failure::Lost { message: message.into() };
    Ok(match (recorded, end) {
        (Some(Ending::Completed), _) => {
            return Err(lost("its result was written, and is no longer there"));
        }
        (_, Some(End::Cancelled)) | (Some(Ending::Interrupted(Cause::Cancelled)), _) => {
            return Err(Failure::Cancelled);
        }
        // A job that the scheduler has forgotten may have been cancelled, so it is not queued again.
        (Some(Ending::Failed(failure)), None) => return Err(failure),
        (_, None) => {
            return Err(lost(
                "the scheduler no longer knows it, and it left no result; it was cancelled while it waited, \
                 or killed; restart it to go on from its last checkpoint",
            ));
        }
        (Some(Ending::Failed(failure)), _) => Ending::Failed(failure),
        (_, Some(End::Preempted)) => Ending::Interrupted(Cause::Preempted),
        (_, Some(End::NodeFailure)) => Ending::Interrupted(Cause::NodeFailure),
        (_, Some(End::Requeued { .. })) => Ending::Interrupted(Cause::Requeued),
        (_, Some(End::TimedOut)) => Ending::Interrupted(Cause::TimeLimit),
        (_, Some(End::OutOfMemory)) => Ending::Failed(Failure::OutOfMemory),
        // When one rank's supervisor is killed, a SIGTERM is all that the others learn of it.
        (None | Some(Ending::Interrupted(Cause::Signal)), Some(End::Exited(code @ 129..=192))) => {
            Ending::Failed(Failure::Signal { signal: code - 128 })
        }
        (Some(interrupted), _) => interrupted,
        (None, Some(_)) => Ending::Failed(lost("its supervisor ended without recording why")),
    })
}

/// Why a job that began no attempt has failed; `None` if it should be submitted again.
fn failure_before_attempt(job: EndedJob) -> Option<Failure> {
    let launch = |message: String| Failure::Launch { message };
    Some(match (job.end, job.log) {
        (Some(End::Preempted | End::NodeFailure | End::Requeued { .. }), _) => return None,
        // A preemption's SIGTERM may come before the supervisor can catch it, and then looks like this.
        (Some(End::Exited(143)), _) if job.may_launch_again => return None,
        (Some(End::Cancelled), _) => Failure::Cancelled,
        (Some(End::TimedOut), _) => Failure::TimedOut,
        (Some(End::OutOfMemory), _) => Failure::OutOfMemory,
        (Some(End::Exited(137)), _) => Failure::Signal { signal: 9 },
        (Some(End::NeverStarted), Some(log)) if !log.is_empty() => launch(log),
        (Some(End::NeverStarted), _) => launch("the scheduler gave up on starting it".into()),
        (_, Some(log)) if log.is_empty() => launch("its script ended before the task began".into()),
        (Some(End::Exited(13 | 126)), Some(log)) if log.contains("Permission denied") => {
            launch(format!(
                "its program may not be run; choose a folder that the nodes mount without noexec:\n{log}"
            ))
        }
        (_, Some(log)) => {
            launch(format!("its script ended before the task began, and said:\n{log}"))
        }
        (Some(_), None) => launch(format!(
            "it ended without writing {}; the folder must be on a file system that the nodes share",
            job.log_path.display()
        )),
        (None, None) => Failure::Lost {
            message: "it left the queue without a trace; it was cancelled while it waited, \
                      or the nodes cannot write to its folder"
                .into(),
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_job_known_not_to_be_cancelled_can_go_on() {
        let stop = Ending::Interrupted;
        let causes = [Cause::Preempted, Cause::TimeLimit, Cause::Requeued, Cause::Signal];
        for recorded in causes.map(|cause| Some(stop(cause))).into_iter().chain([None]) {
            assert_eq!(diagnose(recorded.clone(), Some(End::Cancelled)), Err(Failure::Cancelled));
            assert!(matches!(diagnose(recorded.clone(), None), Err(Failure::Lost { .. })));
            assert_eq!(
                diagnose(recorded.clone(), Some(End::Preempted)),
                Ok(stop(Cause::Preempted))
            );
            assert_eq!(diagnose(recorded, Some(End::NodeFailure)), Ok(stop(Cause::NodeFailure)));
        }
        assert_eq!(
            diagnose(Some(stop(Cause::Cancelled)), Some(End::Preempted)),
            Err(Failure::Cancelled)
        );
    }

    #[test]
    fn a_killed_supervisor_is_reported_by_its_signal() {
        assert_eq!(
            diagnose(None, Some(End::Exited(137))),
            Ok(Ending::Failed(Failure::Signal { signal: 9 }))
        );
        assert_eq!(
            diagnose(None, Some(End::OutOfMemory)),
            Ok(Ending::Failed(Failure::OutOfMemory))
        );
    }

    /// Every combination of the facts that bear on an ended job.
    fn ended_jobs() -> Vec<EndedJob> {
        use End::*;
        let ends =
            [Exited(0), Exited(137), Cancelled, TimedOut, Preempted, NodeFailure, OutOfMemory];
        let ends = ends.into_iter().chain([Requeued { hold: true }, NeverStarted]).map(Some);
        let recorded = [
            Ending::Completed,
            Ending::Interrupted(Cause::Preempted),
            Ending::Failed(Failure::OutOfMemory),
        ];
        let mut jobs = Vec::new();
        for end in ends.chain([None]) {
            for recorded in recorded.iter().cloned().map(Some).chain([None]) {
                for bits in 0..64 {
                    let [has_attempt, has_results, was_requeued, is_stopped, may_launch_again] =
                        [1, 2, 4, 8, 16].map(|bit| bits & bit != 0);
                    let attempt = has_attempt.then(|| LastAttempt {
                        recorded: recorded.clone(),
                        is_stranded: false,
                        has_results,
                        was_requeued,
                    });
                    let stop = is_stopped.then_some(StopMarker::Cancelled);
                    jobs.push(EndedJob {
                        end,
                        attempt,
                        stop,
                        may_launch_again,
                        is_launch_failure: bits & 32 != 0,
                        ..Default::default()
                    });
                }
            }
        }
        jobs
    }

    #[test]
    fn no_result_is_lost_no_cancelled_job_goes_on_and_no_ended_job_is_left() {
        for job in ended_jobs() {
            let action = decide(UnitFacts::Ended(job.clone()));
            let has_results = job.attempt.as_ref().is_some_and(|attempt| attempt.has_results);
            assert_eq!(action == UnitAction::Commit(None), has_results, "{job:?}");
            let may_be_cancelled =
                job.stop.is_some() || matches!(job.end, None | Some(End::Cancelled));
            assert!(!may_be_cancelled || matches!(action, UnitAction::Commit(_)), "{job:?}");
            assert_ne!(action, UnitAction::Nothing, "{job:?}");
        }
    }

    #[test]
    fn an_end_that_was_seen_and_then_forgotten_names_the_cause_and_revives_nothing() {
        let forgotten = |job: EndedJob| {
            decide(UnitFacts::Ended(EndedJob { end: None, seen_end: job.end, ..job }))
        };
        for job in ended_jobs() {
            assert!(matches!(forgotten(job.clone()), UnitAction::Commit(_)), "{job:?}");
        }
        for (end, failure) in [
            (End::Exited(137), Failure::Signal { signal: 9 }),
            (End::OutOfMemory, Failure::OutOfMemory),
            (End::TimedOut, Failure::TimedOut),
            (End::Cancelled, Failure::Cancelled),
        ] {
            let (end, attempt) = (Some(end), Some(LastAttempt::default()));
            let job = EndedJob { end, attempt, ..Default::default() };
            assert_eq!(forgotten(job), UnitAction::Commit(Some(failure)));
        }
    }

    #[test]
    fn a_sigterm_before_the_attempt_costs_the_run_nothing_but_not_for_ever() {
        let requeued = LastAttempt { was_requeued: true, ..Default::default() };
        for attempt in [None, Some(requeued)] {
            let after = |may_launch_again| {
                let (end, attempt, log) =
                    (Some(End::Exited(143)), attempt.clone(), Some(String::new()));
                decide(UnitFacts::Ended(EndedJob {
                    end,
                    attempt,
                    log,
                    may_launch_again,
                    ..Default::default()
                }))
            };
            assert_eq!(after(true), UnitAction::Resubmit { hold: false });
            assert!(matches!(after(false), UnitAction::Commit(Some(Failure::Launch { .. }))));
        }
    }

    #[test]
    fn a_network_file_system_gets_time_to_show_a_result() {
        let after = |ended_for| {
            let (end, attempt) = (Some(End::Exited(0)), Some(LastAttempt::default()));
            decide(UnitFacts::Ended(EndedJob {
                end,
                attempt,
                may_lag: true,
                ended_for,
                ..Default::default()
            }))
        };
        assert_eq!(after(None), UnitAction::StartClock(FirstSeen::Ended));
        assert_eq!(after(Some(VISIBILITY_GRACE / 2)), UnitAction::Nothing);
        assert!(matches!(after(Some(VISIBILITY_GRACE)), UnitAction::EndAttempt { .. }));
    }

    #[test]
    fn a_wait_in_the_queue_ends_at_its_limit() {
        let limit = Duration::from_secs(60);
        let after = |waited| {
            let deadline = Some(PendingLimit { limit, waited });
            decide(UnitFacts::Waiting { stop: None, deadline, has_hold_changed: false })
        };
        assert_eq!(after(None), UnitAction::StartClock(FirstSeen::Pending));
        assert_eq!(after(Some(limit / 2)), UnitAction::Nothing);
        assert_eq!(after(Some(limit)), UnitAction::Stop(StopMarker::PendingTooLong));
    }
}
