//! When a profile asks the scheduler for a worker, and when it stops trying. No I/O happens here.

use std::time::{Duration, Instant};

use sendoff_store::{Failure, JobId};

use crate::ProfileSpec;

/// The pause after a failed request doubles each time, between these two.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// A worker that has been asked for, and has not attached.
#[derive(Clone, Copy, Debug)]
pub(super) struct PendingWorker {
    pub worker_id: u64,
    pub job: Option<JobId>,
    since: Instant,
    last_wanted: Instant,
}

/// One profile's workers and its requests for more.
#[derive(Debug, Default)]
pub(super) struct Supply {
    pub outstanding: Option<PendingWorker>,
    /// How many workers are attached.
    pub workers: u32,
    pub failed_tries: u32,
    /// When the last try failed, what its calls would fail with, and why in message.
    pub last_failure: Option<(Instant, Failure, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SupplyStep {
    Wait,
    Ask,
    /// Cancel the request, since it has taken too long.
    Expire,
    /// Cancel the request, since no call needs it any more.
    Withdraw,
    /// Calls wait, and the profile has all the workers that it may.
    Full,
    GiveUp,
}

impl Supply {
    /// What to do now. `is_wanted` says whether calls wait for which this is the smallest profile.
    pub fn step(&mut self, profile: &ProfileSpec, is_wanted: bool, now: Instant) -> SupplyStep {
        if let Some(request) = &mut self.outstanding {
            request.last_wanted = if is_wanted { now } else { request.last_wanted };
            return match profile.provision_timeout {
                Some(limit) if now - request.since >= limit => SupplyStep::Expire,
                _ if now - request.last_wanted >= profile.max_idle => SupplyStep::Withdraw,
                _ => SupplyStep::Wait,
            };
        }
        let pause = FIRST_PAUSE * (1 << self.failed_tries.saturating_sub(1).min(16));
        match &self.last_failure {
            _ if !is_wanted => SupplyStep::Wait,
            _ if self.workers >= profile.max_workers => SupplyStep::Full,
            _ if self.failed_tries >= profile.max_tries => SupplyStep::GiveUp,
            Some((when, ..)) if now - *when < pause.min(LONGEST_PAUSE) => SupplyStep::Wait,
            _ => SupplyStep::Ask,
        }
    }

    pub fn ask(&mut self, worker_id: u64, now: Instant) {
        self.outstanding =
            Some(PendingWorker { worker_id, job: None, since: now, last_wanted: now });
    }

    pub fn fail(&mut self, failure: Failure, message: String, now: Instant) {
        (self.outstanding, self.last_failure) = (None, Some((now, failure, message)));
        self.failed_tries += 1;
    }

    pub fn arrive(&mut self) {
        *self = Self { workers: self.workers + 1, ..Self::default() };
    }

    /// The worker may have been what the site's limits objected to, so the tries start over.
    pub fn depart(&mut self) {
        (self.workers, self.failed_tries) = (self.workers - 1, 0);
    }

    /// Lets a profile try again if it gave up at least the longest pause ago.
    pub fn on_new_call(&mut self, profile: &ProfileSpec, now: Instant) {
        if self.failed_tries >= profile.max_tries
            && self.last_failure.as_ref().is_some_and(|(when, ..)| now - *when >= LONGEST_PAUSE)
        {
            self.failed_tries = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{SupplyStep::*, *};

    const SECOND: Duration = Duration::from_secs(1);

    /// The steps other than waiting in 1000 seconds, with their times, if `answer` follows each request.
    fn steps(
        profile: ProfileSpec,
        wanted_until: u32,
        answer: impl Fn(&mut Supply, Instant),
    ) -> Vec<(u32, SupplyStep)> {
        let (mut supply, start, mut steps) = (Supply::default(), Instant::now(), Vec::new());
        for second in 0..1000 {
            let now = start + SECOND * second;
            let step = supply.step(&profile, second < wanted_until, now);
            steps.extend((step != Wait).then_some((second, step)));
            match step {
                Ask => {
                    supply.ask(second.into(), now);
                    answer(&mut supply, now);
                }
                Expire => supply.fail(Failure::PendingTooLong, String::new(), now),
                Withdraw => supply.outstanding = None,
                Full | GiveUp => break,
                Wait => {}
            }
        }
        steps
    }

    #[test]
    fn every_rule_of_provisioning() {
        let profile = || ProfileSpec::new("p");
        let refuse = |supply: &mut Supply, now| supply.fail(Failure::Cancelled, "no".into(), now);
        assert_eq!(steps(profile(), 0, |_, _| ()), [], "nothing waits");
        assert_eq!(steps(profile(), 1000, |_, _| ()), [(0, Ask)], "one request, however long");
        assert_eq!(
            steps(ProfileSpec { max_workers: 2, ..profile() }, 1000, |supply, _| supply.arrive()),
            [(0, Ask), (1, Ask), (2, Full)]
        );
        assert_eq!(
            steps(profile(), 1000, refuse),
            [(0, Ask), (1, Ask), (3, Ask), (7, Ask), (15, Ask), (16, GiveUp)]
        );
        assert_eq!(
            steps(
                ProfileSpec { provision_timeout: Some(SECOND * 10), max_tries: 2, ..profile() },
                1000,
                |_, _| ()
            ),
            [(0, Ask), (10, Expire), (11, Ask), (21, Expire), (22, GiveUp)]
        );
        assert_eq!(
            steps(ProfileSpec { max_idle: SECOND * 30, ..profile() }, 6, |_, _| ()),
            [(0, Ask), (35, Withdraw)]
        );
        let patient = steps(ProfileSpec { max_tries: u32::MAX, ..profile() }, 1000, refuse);
        assert_eq!(patient[patient.len() - 1].0 - patient[patient.len() - 2].0, 60);
    }

    #[test]
    fn a_new_call_revives_a_profile_only_after_a_rest() {
        let profile = ProfileSpec { max_tries: 1, ..ProfileSpec::new("p") };
        let (mut supply, start) = (Supply::default(), Instant::now());
        supply.fail(Failure::Cancelled, "no".into(), start);
        assert_eq!(supply.step(&profile, true, start + SECOND * 600), GiveUp);
        for (second, expected) in [(59, GiveUp), (60, Ask)] {
            supply.on_new_call(&profile, start + SECOND * second);
            assert_eq!(supply.step(&profile, true, start + SECOND * second), expected);
        }
    }
}
