//! When a profile asks the scheduler for a worker, and when it stops trying. No I/O happens here.

use std::time::{Duration, Instant};

use super::Offer;
use crate::{Failure, JobId};

/// The pause after a try in vain doubles from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// A worker that has been asked for, and has not attached.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outstanding {
    pub ticket: u64,
    pub job: Option<JobId>,
    since: Instant,
    last_wanted: Instant,
}

#[derive(Debug, Default)]
pub(super) struct Supply {
    pub outstanding: Option<Outstanding>,
    /// How many workers are attached.
    pub workers: u32,
    pub failed_tries: u32,
    /// When the last try failed, what its calls would fail with, and why in words.
    pub setback: Option<(Instant, Failure, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Wait,
    Ask,
    /// Cancel the request: it took too long, or is not needed any more.
    Expire,
    Withdraw,
    /// Calls wait, and the profile has all the workers that it may.
    Full,
    GiveUp,
}

impl Supply {
    /// What to do now. `is_wanted` says whether calls wait for which this is the smallest profile.
    pub fn step(&mut self, offer: &Offer, is_wanted: bool, now: Instant) -> Step {
        if let Some(request) = &mut self.outstanding {
            request.last_wanted = if is_wanted { now } else { request.last_wanted };
            return match offer.provision_timeout {
                Some(limit) if now - request.since >= limit => Step::Expire,
                _ if now - request.last_wanted >= offer.max_idle => Step::Withdraw,
                _ => Step::Wait,
            };
        }
        let pause = FIRST_PAUSE * (1 << self.failed_tries.saturating_sub(1).min(16));
        match &self.setback {
            _ if !is_wanted => Step::Wait,
            _ if self.workers >= offer.max_workers => Step::Full,
            _ if self.failed_tries >= offer.max_tries => Step::GiveUp,
            Some((when, ..)) if now - *when < pause.min(LONGEST_PAUSE) => Step::Wait,
            _ => Step::Ask,
        }
    }

    pub fn ask(&mut self, ticket: u64, now: Instant) {
        self.outstanding = Some(Outstanding { ticket, job: None, since: now, last_wanted: now });
    }

    pub fn fail(&mut self, failure: Failure, words: String, now: Instant) {
        (self.outstanding, self.setback) = (None, Some((now, failure, words)));
        self.failed_tries += 1;
    }

    pub fn arrive(&mut self) {
        *self = Self { workers: self.workers + 1, ..Self::default() };
    }

    /// The worker may have been what the site's limits objected to, so the tries start over.
    pub fn depart(&mut self) {
        (self.workers, self.failed_tries) = (self.workers - 1, 0);
    }

    /// A new call revives a profile that was given up on a while ago.
    pub fn reconsider(&mut self, offer: &Offer, now: Instant) {
        if self.failed_tries >= offer.max_tries
            && self.setback.as_ref().is_some_and(|(when, ..)| now - *when >= LONGEST_PAUSE)
        {
            self.failed_tries = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use sendoff_backend::BackendKind;

    use super::{Step::*, *};
    use crate::{Options, WorkerProfile};

    const SECOND: Duration = Duration::from_secs(1);

    /// The steps other than waiting in 1000 seconds, with their times, if `answer` follows each request.
    fn steps(
        profile: WorkerProfile,
        wanted_until: u32,
        answer: impl Fn(&mut Supply, Instant),
    ) -> Vec<(u32, Step)> {
        let offer = profile.offer(&Options::new(), BackendKind::Local).unwrap();
        let (mut supply, start, mut steps) = (Supply::default(), Instant::now(), Vec::new());
        for second in 0..1000 {
            let now = start + SECOND * second;
            let step = supply.step(&offer, second < wanted_until, now);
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
        let profile = || WorkerProfile::new("p");
        let refuse = |supply: &mut Supply, now| supply.fail(Failure::Cancelled, "no".into(), now);
        assert_eq!(steps(profile(), 0, |_, _| ()), [], "nothing waits");
        assert_eq!(steps(profile(), 1000, |_, _| ()), [(0, Ask)], "one request, however long");
        assert_eq!(
            steps(profile().max_workers(2), 1000, |supply, _| supply.arrive()),
            [(0, Ask), (1, Ask), (2, Full)]
        );
        assert_eq!(
            steps(profile(), 1000, refuse),
            [(0, Ask), (1, Ask), (3, Ask), (7, Ask), (15, Ask), (16, GiveUp)]
        );
        assert_eq!(
            steps(profile().provision_timeout(SECOND * 10).max_tries(2), 1000, |_, _| ()),
            [(0, Ask), (10, Expire), (11, Ask), (21, Expire), (22, GiveUp)]
        );
        assert_eq!(
            steps(profile().max_idle(SECOND * 30), 6, |_, _| ()),
            [(0, Ask), (35, Withdraw)]
        );
        let patient = steps(profile().max_tries(u32::MAX), 1000, refuse);
        assert_eq!(patient[patient.len() - 1].0 - patient[patient.len() - 2].0, 60);
    }

    #[test]
    fn a_new_call_revives_a_profile_only_after_a_rest() {
        let offer = WorkerProfile::new("p")
            .max_tries(1)
            .offer(&Options::new(), BackendKind::Local)
            .unwrap();
        let (mut supply, start) = (Supply::default(), Instant::now());
        supply.fail(Failure::Cancelled, "no".into(), start);
        assert_eq!(supply.step(&offer, true, start + SECOND * 600), GiveUp);
        for (second, expected) in [(59, GiveUp), (60, Ask)] {
            supply.reconsider(&offer, start + SECOND * second);
            assert_eq!(supply.step(&offer, true, start + SECOND * second), expected);
        }
    }
}
