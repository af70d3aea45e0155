//! Agreeing, through the folder, on one ending for all ranks of an attempt.

use std::time::{Duration, Instant};

use sendoff_job::UnitView;
use sendoff_store::{Ending, FirstRankExit, Journal, Result};

use super::{
    conclusion::{RankFacts, WAIT_FOR_RANKS, is_own_cause, joint_ending},
    state::{Supervisor, TICK},
};

impl Supervisor<'_> {
    /// Waits for `delay`, and says whether this rank is then the first to end without a result.
    pub fn is_first_after(&mut self, delay: Duration) -> bool {
        let began = Instant::now();
        while let Some(left) = delay.checked_sub(began.elapsed()) {
            self.step(left.min(TICK));
        }
        self.unit.claim_exiting(self.setup.attempt.number, self.setup.rank.rank).unwrap_or(false)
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
        let (began, attempt) = (Instant::now(), self.setup.attempt.number);
        let is_due = |view: UnitView| {
            view.listing.is_exiting(attempt) && !view.listing.has::<FirstRankExit>(attempt)
        };
        while began.elapsed() < WAIT_FOR_RANKS && self.look().is_ok_and(is_due) {
            self.step(TICK);
        }
        self.handle_signals();
    }

    fn await_all_ranks(&mut self, own: Ending) -> Result<Ending> {
        let (attempt, mut ended, mut since) = (self.setup.attempt.clone(), 1, None);
        // On a full disk no first exit can be written, but the journals have room for their ends.
        let mut in_journals = Some(own).filter(|own| *own != Ending::Completed);
        loop {
            while ended < attempt.world_size
                && let Some((_, ending, _)) =
                    Journal::read(&self.unit.journal(attempt.number, ended))?.end()
            {
                in_journals =
                    in_journals.or((*ending != Ending::Completed).then(|| ending.clone()));
                ended += 1;
            }
            let view = self.look()?;
            let written = view.first_exit(attempt.number)?.map(|first_exit| first_exit.ending);
            let first_exit = written.or(in_journals.clone()).or(self.policy.cut_short());
            let have_all_results = view.listing.has_results(&attempt);
            since = since.or((have_all_results || first_exit.is_some()).then(Instant::now));
            let facts = RankFacts {
                have_all_results,
                have_all_ended: ended == attempt.world_size,
                first_exit,
                waited: since.map_or(Duration::ZERO, |since| since.elapsed()),
                epilog_allowance: self.epilog_allowance(),
            };
            if let Some(ending) = joint_ending(facts, &self.policy) {
                return Ok(ending);
            }
            self.step(TICK);
        }
    }
}
