//! Adding to the history the holds and releases that a scheduler has published.
//!
//! Holds and releases alternate, so two accounts of one wait can differ only in how many they have.
//! The folder's account is lengthened to the published one, and never past it. So nothing is doubled,
//! whoever else records the same changes, and however often or late they are published.

use jiff::SignedDuration;
use sendoff_backend::HoldNews;
use sendoff_store::{Attempt, Hold, Result};

use crate::{StoredJob, UnitView};

/// Twice what a cluster's authentication commonly lets its clocks differ by.
const CLOCK_SLACK: SignedDuration = SignedDuration::from_mins(10);

/// The changes of state among `all`, from the state `held`.
fn changes<T>(mut held: bool, all: &[T], is_held: impl Fn(&T) -> bool) -> Vec<&T> {
    all.iter().filter(|one| std::mem::replace(&mut held, is_held(one)) != held).collect()
}

/// The next change that `recorded` lacks, of a wait that began in the state `held`.
fn next_missing(held: bool, recorded: &[Hold], mut news: Vec<HoldNews>) -> Option<HoldNews> {
    news.sort_by_key(|news| news.time);
    let mut seen = std::collections::HashSet::new();
    news.retain(|news| seen.insert((news.time, news.held)));
    // The news may not reach back to the start of the wait.
    let horizon = news.first()?.time.checked_sub(CLOCK_SLACK).ok()?;
    let (earlier, recorded) =
        recorded.split_at(recorded.iter().take_while(|hold| hold.time < horizon).count());
    let held = earlier.last().map_or(held, |hold| hold.held);
    let known = changes(held, recorded, |hold| hold.held).len();
    changes(held, &news, |news| news.held).get(known).map(|&news| news.clone())
}

impl StoredJob {
    /// Records those of `news` that the unit's history lacks. `id` is the scheduler job that they are of.
    pub(super) fn add_holds(&self, index: u64, id: &str, news: &[HoldNews]) -> Result<()> {
        let waits: std::collections::BTreeSet<u32> =
            news.iter().map(|news| news.restarts).collect();
        for restarts in waits {
            // Each turn adds a record, or finds that another process has.
            for _ in 0..2 * news.len() {
                let view = self.read_unit(index)?;
                let is_same = self.scheduler_job(&view)?.filter(|job| job.queued.id.id == id);
                let Some(job) = is_same else { return Ok(()) };
                let is_element = job.array.is_some();
                match self.missing_hold(&view, restarts, is_element, news)? {
                    Some(hold) => view.record_hold(&hold)?,
                    None => break,
                }
            }
        }
        Ok(())
    }

    /// The next record for the wait that followed the scheduler's `restarts`-th requeue.
    fn missing_hold(
        &self,
        view: &UnitView,
        restarts: u32,
        is_element: bool,
        news: &[HoldNews],
    ) -> Result<Option<Hold>> {
        let mut attempts: Vec<Attempt> = view.all()?;
        attempts.retain(|attempt| attempt.submission == view.submission_number);
        let before = attempts.iter().rfind(|attempt| attempt.restarts < restarts);
        let has_started = attempts.iter().any(|attempt| attempt.restarts >= restarts);
        // Requeues that no attempt saw, and those after the outcome, are left to polling.
        let is_explained = restarts == before.map_or(0, |attempt| attempt.restarts + 1);
        if !is_explained || before.is_some() && !has_started && view.is_finished() {
            return Ok(None);
        }
        let before = before.map(|attempt| attempt.number);
        let after_attempt = before.unwrap_or(view.submission.after_attempt);
        let held = self.was_queued_held(view, before)?;
        let mut recorded: Vec<Hold> = view.all()?;
        recorded.retain(|hold| hold.is_of(view.submission_number, after_attempt));
        if recorded.iter().any(|hold| hold.restarts > Some(restarts)) {
            return Ok(None);
        }

        // What was done to an array may have come after this element had left the queue.
        let is_in_doubt = is_element && (has_started || view.is_finished());
        let is_ours = |news: &&HoldNews| {
            let is_of_an_older_job =
                view.submission.time.duration_since(news.submitted) > CLOCK_SLACK;
            news.restarts == restarts && !is_of_an_older_job && (news.is_alone || !is_in_doubt)
        };
        let missing = next_missing(held, &recorded, news.iter().filter(is_ours).cloned().collect());
        Ok(missing.map(|HoldNews { held, reason, time, is_alone, .. }| Hold {
            after_attempt,
            is_alone,
            time,
            ..view.hold_record(held, reason)
        }))
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    fn news(second: i64, held: bool) -> HoldNews {
        let time = Timestamp::from_second(second).unwrap();
        HoldNews {
            held,
            reason: None,
            time,
            submitted: time,
            restarts: 0,
            cluster: None,
            is_alone: false,
        }
    }

    fn record(HoldNews { held, time, .. }: HoldNews) -> Hold {
        Hold {
            held,
            reason: None,
            submission: 0,
            after_attempt: 0,
            restarts: None,
            is_alone: false,
            was_unsent: false,
            time,
        }
    }

    fn catch_up(began_held: bool, recorded: &mut Vec<Hold>, heard: &[HoldNews]) {
        while let Some(missing) = next_missing(began_held, recorded, heard.to_vec()) {
            recorded.push(record(missing));
        }
    }

    #[test]
    fn no_mix_of_polls_and_unreliable_records_doubles_a_change() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (began_held, step) = (random.bool(), [1, 500][random.usize(..2)]);
            let (mut truth, mut recorded) = (Vec::new(), Vec::<Hold>::new());
            let mut consumers = [Vec::new(), Vec::new()];
            for turn in 1..40 {
                let held = began_held ^ (truth.len() % 2 == 1);
                match random.u8(..4) {
                    0 => truth.push(news(turn * step, !held)),
                    1 if recorded.last().map_or(began_held, |hold| hold.held) != held => {
                        recorded.push(record(news(turn * step, held)))
                    }
                    _ => {
                        let heard = &mut consumers[random.usize(..2)];
                        heard.extend(random.choice(&truth).cloned());
                        catch_up(began_held, &mut recorded, heard);
                    }
                }
                assert!(recorded.len() <= truth.len(), "seed {seed}");
            }
            catch_up(began_held, &mut recorded, &truth);
            assert_eq!(recorded.len(), truth.len(), "seed {seed}");
        }
    }

    #[test]
    fn news_that_begin_late_add_to_what_is_long_past() {
        let mut recorded = vec![record(news(0, true)), record(news(1, false))];
        catch_up(false, &mut recorded, &[news(5000, true), news(5001, false)]);
        assert_eq!(
            Vec::from_iter(recorded.iter().map(|hold| hold.time.as_second())),
            [0, 1, 5000, 5001]
        );
    }
}
