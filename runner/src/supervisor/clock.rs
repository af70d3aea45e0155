//! The attempt's time limit. Schedulers warn late or not at all, and round limits to minutes.

use std::time::{Duration, Instant};

use sendoff_backend::{AllocationStatus, Settings};

/// A job that ends sooner never asks the scheduler.
const FIRST_QUERY: Duration = Duration::from_secs(1);
const AFTER_SILENCE: Duration = Duration::from_secs(30);
/// Schedulers count in whole seconds, so a smaller change is none.
const NOISE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum TimeStage {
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
    next_query: Option<Instant>,
    /// The stage as of the last question. A limit can be extended, so each step is asked about.
    confirmed: TimeStage,
}

impl Clock {
    pub fn new(started: Instant, settings: &Settings) -> Self {
        let limit = settings.timeout.map(|timeout| timeout.0);
        let deadline = limit.and_then(|limit| started.checked_add(limit));
        let (settings, next_query) = (settings.clone(), Some(started + FIRST_QUERY));
        Self { started, settings, limit, deadline, next_query, confirmed: TimeStage::Early }
    }

    pub fn left(&self, now: Instant) -> Option<Duration> {
        Some(self.deadline?.saturating_duration_since(now))
    }

    pub fn stage(&self) -> TimeStage {
        self.confirmed
    }

    fn stage_at(&self, now: Instant) -> TimeStage {
        match self.left(now).zip(self.limit) {
            Some((Duration::ZERO, _)) => TimeStage::Up,
            Some((left, limit)) if left <= self.settings.lead(limit) => TimeStage::Late,
            _ => TimeStage::Early,
        }
    }

    pub fn needs_query(&self, now: Instant) -> bool {
        self.stage_at(now) > self.confirmed || self.next_query.is_some_and(|at| at <= now)
    }

    /// Takes the scheduler's answer, or its silence.
    pub fn learn(&mut self, answer: Option<&AllocationStatus>, now: Instant) {
        self.next_query = answer.is_none().then(|| now + AFTER_SILENCE);
        if let Some(status) = answer {
            let theirs = status.left.and_then(|left| now.checked_add(left));
            let is_ours_rounded = |ours: &Duration| {
                let rounded = ours.as_millis().div_ceil(60_000) * 60;
                status.limit.is_some_and(|limit| {
                    u128::from(limit.as_secs()) == rounded || limit.abs_diff(*ours).as_secs() == 0
                })
            };
            let exact = self.settings.timeout.map(|timeout| timeout.0).filter(is_ours_rounded);
            let deadline = match (exact.and_then(|exact| self.started.checked_add(exact)), theirs) {
                (Some(ours), Some(theirs)) if theirs + NOISE < ours => Some(theirs),
                (ours, theirs) => ours.or(theirs),
            };
            let change = deadline.zip(self.deadline).map(|(new, old)| new.max(old) - new.min(old));
            let is_noise = change.is_some_and(|change| change < NOISE);
            self.limit = exact.or(status.limit);
            self.deadline = if is_noise { self.deadline } else { deadline };
        }
        self.confirmed = self.stage_at(now);
    }
}

#[cfg(test)]
mod tests {
    use sendoff_backend::{AllocationState, Span};

    use super::*;

    /// The stage at each second, given the scheduler's limit at that second.
    fn hours(
        timeout: Option<u64>,
        limit_at: impl Fn(u64) -> u64,
        seconds: [u64; 3],
    ) -> [TimeStage; 3] {
        let (start, span) = (Instant::now(), Duration::from_secs);
        let mut clock = Clock::new(
            start,
            &Settings { timeout: timeout.map(span).map(Span), ..Default::default() },
        );
        let mut stage_at = |second| {
            let (limit, now) = (span(limit_at(second)), start + span(second));
            if clock.needs_query(now) {
                let left = Some(limit.saturating_sub(span(second)));
                clock.learn(
                    Some(&AllocationStatus {
                        state: AllocationState::Running,
                        limit: Some(limit),
                        left,
                    }),
                    now,
                );
            }
            clock.stage()
        };
        let all: Vec<TimeStage> = (0..=seconds[2]).map(&mut stage_at).collect();
        seconds.map(|second| all[second as usize])
    }

    #[test]
    fn warns_ahead_of_the_limit_that_is_in_force() {
        use TimeStage::*;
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
