//! The attempt's time limit. Schedulers warn late or not at all, and round limits to minutes.

use std::time::{Duration, Instant};

use sendoff_backend::{AllocationStatus, Settings};

/// A job that ends sooner never asks the scheduler.
const FIRST_QUESTION: Duration = Duration::from_secs(1);
const AFTER_SILENCE: Duration = Duration::from_secs(30);
/// Schedulers count in whole seconds, so a smaller change is none.
const NOISE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Hour {
    Early,
    /// Within the warning lead.
    Late,
    Up,
}

pub(super) struct Clock {
    started: Instant,
    settings: Settings,
    limit: Option<Duration>,
    deadline: Option<Instant>,
    next_question: Option<Instant>,
    /// The hour as of the last question. A limit can be extended, so each step is asked about.
    confirmed: Hour,
}

impl Clock {
    pub fn new(started: Instant, settings: &Settings) -> Self {
        let limit = settings.timeout.map(|timeout| timeout.0);
        let deadline = limit.and_then(|limit| started.checked_add(limit));
        let next_question = Some(started + FIRST_QUESTION);
        Self {
            started,
            settings: settings.clone(),
            limit,
            deadline,
            next_question,
            confirmed: Hour::Early,
        }
    }

    pub fn left(&self, now: Instant) -> Option<Duration> {
        Some(self.deadline?.saturating_duration_since(now))
    }

    pub fn hour(&self) -> Hour {
        self.confirmed
    }

    fn hour_at(&self, now: Instant) -> Hour {
        match self.left(now).zip(self.limit) {
            Some((Duration::ZERO, _)) => Hour::Up,
            Some((left, limit)) if left <= self.settings.lead(limit) => Hour::Late,
            _ => Hour::Early,
        }
    }

    pub fn has_a_question(&self, now: Instant) -> bool {
        self.hour_at(now) > self.confirmed || self.next_question.is_some_and(|at| at <= now)
    }

    /// Takes the scheduler's answer, or its silence.
    pub fn learn(&mut self, answer: Option<&AllocationStatus>, now: Instant) {
        self.next_question = answer.is_none().then(|| now + AFTER_SILENCE);
        if let Some(standing) = answer {
            let theirs = standing.left.and_then(|left| now.checked_add(left));
            let is_ours_rounded = |ours: &Duration| {
                let rounded = ours.as_millis().div_ceil(60_000) * 60;
                standing.limit.is_some_and(|limit| {
                    u128::from(limit.as_secs()) == rounded || limit.abs_diff(*ours).as_secs() == 0
                })
            };
            let exact = self.settings.timeout.map(|timeout| timeout.0).filter(is_ours_rounded);
            let deadline = match (exact.and_then(|exact| self.started.checked_add(exact)), theirs) {
                (Some(ours), Some(theirs)) if theirs + NOISE < ours => Some(theirs),
                (ours, theirs) => ours.or(theirs),
            };
            let is_noise = deadline
                .zip(self.deadline)
                .is_some_and(|(new, old)| new.max(old) - new.min(old) < NOISE);
            self.limit = exact.or(standing.limit);
            self.deadline = if is_noise { self.deadline } else { deadline };
        }
        self.confirmed = self.hour_at(now);
    }
}

#[cfg(test)]
mod tests {
    use sendoff_backend::{AllocationState, Span};

    use super::*;

    /// The hour at each second, given the scheduler's limit at that second.
    fn hours(timeout: Option<u64>, limit_at: impl Fn(u64) -> u64, seconds: [u64; 3]) -> [Hour; 3] {
        let (start, span) = (Instant::now(), Duration::from_secs);
        let mut clock = Clock::new(
            start,
            &Settings { timeout: timeout.map(span).map(Span), ..Default::default() },
        );
        let mut hour_at = |second| {
            let (limit, now) = (span(limit_at(second)), start + span(second));
            if clock.has_a_question(now) {
                let left = Some(limit.saturating_sub(span(second)));
                clock.learn(
                    Some(&AllocationStatus {
                        verdict: AllocationState::Running,
                        limit: Some(limit),
                        left,
                    }),
                    now,
                );
            }
            clock.hour()
        };
        let all: Vec<Hour> = (0..=seconds[2]).map(&mut hour_at).collect();
        seconds.map(|second| all[second as usize])
    }

    #[test]
    fn warns_ahead_of_the_limit_that_is_in_force() {
        use Hour::*;
        assert_eq!(
            hours(Some(10), |_| 60, [4, 5, 10]),
            [Early, Late, Up],
            "rounded up by the scheduler"
        );
        assert_eq!(hours(Some(600), |_| 600, [509, 510, 600]), [Early, Late, Up]);
        assert_eq!(hours(None, |_| 300, [209, 210, 300]), [Early, Late, Up], "the partition's own");
        let extended = |second| if second < 100 { 300 } else { 900 };
        assert_eq!(hours(Some(300), extended, [809, 810, 900]), [Early, Late, Up]);
    }
}
