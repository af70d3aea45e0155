//! Agreeing, through the folder, on one ending for all ranks of an attempt.

use std::{
    thread,
    time::{Duration, Instant},
};

use sendoff_job::UnitView;
use sendoff_store::{Ending, FirstRankExit, Journal, Result};

use super::{
    conclusion::{RankFacts, WAIT_FOR_RANKS, is_own_cause, joint_ending},
    link::Audience,
    state::{Supervisor, TICK},
};

/// It is shorter than [`WAIT_FOR_RANKS`], after which another rank would offer its own failure.
const WAIT_FOR_SILENT_RANK: Duration = Duration::from_secs(60);

impl Supervisor<'_> {
    /// Waits for `delay`, and says whether this rank is then the first to end without a result.
    pub fn is_first_after(&mut self, delay: Duration) -> bool {
        let began = Instant::now();
        while let Some(left) = delay.checked_sub(began.elapsed()) {
            self.step(left.min(TICK));
        }
        let claimed = self.unit.claim_exiting(self.setup.attempt.number, self.setup.rank.rank);
        let is_first = claimed.unwrap_or(false);
        if is_first && !delay.is_zero() {
            self.await_living_ranks();
        }
        is_first
    }

    /// Waits until every other supervisor has answered, or the job is being stopped. One that was
    /// killed is the cause, and a scheduler whose controller is down says so late.
    fn await_living_ranks(&mut self) {
        let (began, asked) = (self.now(), Instant::now());
        self.tell_ranks(Audience::All);
        while self.link.as_ref().is_some_and(|link| link.misses_a_rank_since(asked))
            && self.policy.cause().is_none()
            && self.looks.first_exit.is_none()
            && self.now() - began < WAIT_FOR_SILENT_RANK
        {
            self.link.iter_mut().for_each(|link| link.greet());
            // Each greeting is answered, so a wait that an answer ends would spin.
            thread::sleep(TICK / 5);
            self.step(Duration::ZERO);
        }
    }

    /// Records this rank's ending if it is the first without a result. Rank 0 then waits for all, and
    /// returns the ending of the whole attempt.
    pub fn join_ranks(
        &mut self,
        mut own: Ending,
        delay: Duration,
        is_first: bool,
    ) -> Result<Ending> {
        if !is_first && !delay.is_zero() && is_own_cause(&own, delay, &self.policy) {
            self.await_exiting_rank();
            own = self.policy.judge(own);
        }
        if is_own_cause(&own, delay, &self.policy) {
            self.record_first_exit(&own);
        }
        self.run_epilogs(&own);
        if self.is_leader() { self.await_all_ranks(own) } else { Ok(own) }
    }

    /// Waits for a rank that has stopped and is still finding out why.
    fn await_exiting_rank(&mut self) {
        let (began, attempt, mut has_news) = (self.now(), self.setup.attempt.number, true);
        let is_due = |view: UnitView| {
            view.listing.is_exiting(attempt) && !view.listing.has::<FirstRankExit>(attempt)
        };
        while self.now() - began < WAIT_FOR_RANKS && (!has_news || self.look().is_ok_and(is_due)) {
            has_news = self.wait_for_news();
        }
        self.handle_signals();
    }

    fn await_all_ranks(&mut self, own: Ending) -> Result<Ending> {
        let (attempt, mut ended, mut since) = (self.setup.attempt.clone(), 1, None);
        // On a full disk no first exit can be written, but the journals have room for their ends.
        let mut in_journals = Some(own).filter(|own| *own != Ending::Completed);
        let (mut written, mut have_all_results, mut has_news) = (None, false, true);
        loop {
            if has_news {
                while ended < attempt.world_size
                    && let Some((_, ending, _)) =
                        Journal::read(&self.unit.journal(attempt.number, ended))?.end()
                {
                    in_journals =
                        in_journals.or((*ending != Ending::Completed).then(|| ending.clone()));
                    ended += 1;
                }
                let view = self.look()?;
                written = view.first_exit(attempt.number)?.map(|first_exit| first_exit.ending);
                have_all_results = view.listing.has_results(&attempt);
            }
            let first_exit = written.clone().or(in_journals.clone()).or(self.policy.cut_short());
            since = since.or((have_all_results || first_exit.is_some()).then(|| self.now()));
            let facts = RankFacts {
                have_all_results,
                have_all_ended: ended == attempt.world_size,
                first_exit,
                waited: since.map_or(Duration::ZERO, |since| self.now() - since),
                epilog_allowance: self.epilog_allowance(),
            };
            if let Some(ending) = joint_ending(facts, &self.policy) {
                return Ok(ending);
            }
            has_news = self.wait_for_news();
        }
    }
}
