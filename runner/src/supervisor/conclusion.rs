//! After the task: one ending for all ranks, and then an outcome or a requeue.

use std::time::{Duration, Instant};

use sendoff_backend::{AllocationState, Requeue};
use sendoff_job::{NextStep, UnitView};
use sendoff_store::{
    Cause, Failure, Result,
    journal::{Ending, Entry, Journal},
    unit::{FirstRankExit, StopMarker},
};

use super::{Supervisor, TICK, complain, memory, policy::News};
use crate::role::say;

/// How long rank 0 waits for the others once one has stopped.
pub(super) const STRAGGLERS: Duration = Duration::from_secs(75);

/// How long a rank holds its failure back, so that a peer's that caused it is recorded first.
fn deference(ending: &Ending) -> Duration {
    let Ending::Failed(failure) = ending else { return Duration::ZERO };
    let words =
        ["connection", "broken pipe", "brokenpipe", "eof", "fill whole buffer", "disconnect"];
    let text = failure.to_string().to_lowercase();
    Duration::from_millis(match failure {
        Failure::Task { .. } | Failure::Panic { .. }
            if words.iter().any(|word| text.contains(word)) =>
        {
            1500
        }
        Failure::Exit { code: 1 } | Failure::Signal { signal: 13 } => 200,
        _ => 0,
    })
}

impl Supervisor<'_> {
    /// Returns the exit code. Only rank 0's can be other than 0, or the rest would be killed early.
    pub(super) fn conclude(mut self, own: Ending) -> Result<i32> {
        let usage = memory::usage();
        // An outcome or a requeue from here would hit the attempt that has taken over.
        if self.look().is_ok_and(|view| self.is_superseded(&view)) {
            self.note(Entry::End { ending: Ending::Interrupted(Cause::NodeFailure), usage });
            return Ok(1);
        }
        if self.brief.attempt.world_size > 1
            && own != Ending::Completed
            && deference(&own).is_zero()
        {
            // Judging asks the scheduler, which can take longer than a peer's deference.
            complain(self.unit.mark_exiting(self.brief.attempt.number));
        }
        let mut ending = self.judge(own);
        if self.brief.attempt.world_size > 1 {
            ending = self.join_ranks(ending)?;
        } else {
            self.run_epilogs(&ending);
        }
        if !(self.is_leader() && self.policy.is_undecided(&ending)) {
            self.note(Entry::End { ending: ending.clone(), usage });
        }
        if !self.is_leader() {
            return Ok(0);
        }
        let failure = match self.next(&ending)? {
            NextStep::Finish(failure) => failure,
            NextStep::Again if self.requeue()? => return Ok(1),
            NextStep::Again => Some(Failure::Cancelled),
        };
        let view = self.look()?;
        if view.submission.run == self.brief.attempt.run {
            self.job.commit(&view, failure.clone())?;
            if view.submission_number != self.brief.attempt.submission {
                self.job.cancel_if_unwanted(view.index)?;
            }
        }
        Ok(match failure {
            None => 0,
            Some(Failure::Exit { code: code @ 1..=255 }) => code,
            Some(_) => 1,
        })
    }

    fn next(&self, ending: &Ending) -> Result<NextStep> {
        self.job.next_step(&self.look()?, self.brief.attempt.number, ending)
    }

    fn judge(&mut self, own: Ending) -> Ending {
        if own != Ending::Completed {
            // The task's subprocess may have had a signal that is still on its way here.
            self.looked = None;
            self.step(Duration::ZERO);
            // A signal can also outrun the scheduler's own record of why it was sent.
            if matches!(self.policy.cause(), None | Some(Cause::Signal)) {
                self.ask_and_hear();
            }
            self.hear_signals();
        }
        self.policy.judge(own)
    }

    /// Waits that long, and then for a peer that has stopped and is still finding out why.
    fn defer(&mut self, deference: Duration) {
        std::thread::sleep(deference);
        let (began, attempt) = (Instant::now(), self.brief.attempt.number);
        let is_due = |view: UnitView| {
            view.listing.is_exiting(attempt) && !view.listing.has::<FirstRankExit>(attempt)
        };
        while began.elapsed() < STRAGGLERS && self.look().is_ok_and(is_due) {
            self.step(TICK);
        }
        self.hear_signals();
    }

    /// Posts this rank's ending if it is the first without a result. Rank 0 then waits for all.
    fn join_ranks(&mut self, mut own: Ending) -> Result<Ending> {
        let (attempt, rank) = (self.brief.attempt.clone(), self.brief.rank);
        if !deference(&own).is_zero() {
            self.defer(deference(&own));
            own = self.policy.judge(own);
        }
        // When a peer's supervisor is killed, the scheduler signals the rest, and alone knows why.
        let is_fallout = !deference(&own).is_zero() && self.policy.cause() == Some(Cause::Signal);
        if own != Ending::Completed && !is_fallout && !self.policy.is_undecided(&own) {
            let node = attempt.hosts.get(rank.node_rank as usize).cloned().unwrap_or_default();
            let first_exit = FirstRankExit { rank: rank.rank, node, ending: own.clone() };
            complain(self.unit.claim(attempt.number, &first_exit).map(drop));
        }
        self.run_epilogs(&own);
        if !self.is_leader() {
            return Ok(own);
        }
        let patience = STRAGGLERS.saturating_add(self.epilog_allowance());
        let (mut awaited, mut halted) = (1, None);
        // On a full disk nothing can be posted, but the journals have room for their ends.
        let mut unposted = Some(own).filter(|own| *own != Ending::Completed);
        loop {
            while awaited < attempt.world_size
                && let Some((_, ending, _)) =
                    Journal::read(&self.unit.journal(attempt.number, awaited))?.end()
            {
                unposted = unposted.or((*ending != Ending::Completed).then(|| ending.clone()));
                awaited += 1;
            }
            let view = self.look()?;
            if view.listing.has_results(&attempt)
                && (awaited == attempt.world_size
                    || halted.get_or_insert_with(Instant::now).elapsed() >= self.epilog_allowance())
            {
                return Ok(Ending::Completed);
            }
            let stopped = self
                .policy
                .cause()
                .filter(|_| self.policy.is_cutting_short())
                .map(Ending::Interrupted);
            let posted = view.first_exit(attempt.number)?.map(|first_exit| first_exit.ending);
            if let Some(ending) = posted.or(unposted.clone()).or(stopped)
                && (awaited == attempt.world_size
                    || halted.get_or_insert_with(Instant::now).elapsed() > patience)
            {
                // A failure that came before any interruption stands.
                return Ok(if matches!(ending, Ending::Failed(_)) {
                    ending
                } else {
                    self.policy.judge(ending)
                });
            }
            self.step(TICK);
        }
    }

    /// Once the scheduler is ending the job, its SIGKILL may come before the task has saved.
    pub(super) fn rescue_if_ending(&mut self) {
        if let AllocationState::Ending(Cause::Preempted | Cause::TimeLimit | Cause::Requeued)
        | AllocationState::Requeueing(_) = self.policy.verdict()
            && let Some(cause) = self.policy.cause()
            && self.is_leader()
            && !self.is_requeued
            && self.next(&Ending::Interrupted(cause)).is_ok_and(|next| next == NextStep::Again)
        {
            complain(self.requeue().map(drop));
        }
    }

    /// Has the job queued again. `false` if it turns out to be cancelled.
    fn requeue(&mut self) -> Result<bool> {
        if std::mem::replace(&mut self.is_requeued, true) {
            return Ok(self.policy.cause() != Some(Cause::Cancelled));
        }
        let hold = self.look().and_then(|view| self.job.is_to_be_held(&view)).unwrap_or(false);
        let is_queued = self.have_scheduler_requeue(hold) || self.submit_successor(hold)?;
        // Whoever requeued it from outside may have held it too.
        let held = hold
            || self.policy.cause() == Some(Cause::Requeued) && self.allocation.holds_successor();
        match is_queued && self.policy.cause() != Some(Cause::Cancelled) {
            true => self.note(Entry::Requeue { held }),
            false => self.unit.mark_stopped(self.brief.attempt.run, StopMarker::Cancelled)?,
        }
        Ok(is_queued && self.policy.cause() != Some(Cause::Cancelled))
    }

    /// The scheduler's word as of now. A rescue on an older one could revive a cancelled job.
    fn current_verdict(&mut self) -> Option<AllocationState> {
        let verdict = self.ask()?;
        self.policy.hear(News::Answer(verdict), Instant::now());
        Some(verdict)
    }

    fn have_scheduler_requeue(&mut self, hold: bool) -> bool {
        // A job can pass from its grace time to its end between the question and the request.
        for _ in 0..3 {
            let how = match self.current_verdict() {
                Some(AllocationState::Requeueing(_)) => return true,
                _ if self.policy.cause() == Some(Cause::Cancelled) => return false,
                Some(AllocationState::Undecided) => return false,
                Some(AllocationState::Ending(_)) => Requeue::Rescue,
                _ => Requeue::IfRunning,
            };
            match self.allocation.requeue(how, hold) {
                Ok(true) if how == Requeue::Rescue => return true,
                Ok(true) => {}
                Ok(false) => return false,
                Err(error) => say(format_args!("{error}")),
            }
        }
        false
    }

    fn submit_successor(&mut self, hold: bool) -> Result<bool> {
        match self.current_verdict() {
            _ if self.policy.cause() == Some(Cause::Cancelled) => return Ok(false),
            Some(AllocationState::Requeueing(_)) => return Ok(true),
            None | Some(AllocationState::Undecided) => {
                let message = "the scheduler does not say whether the job is cancelled, so a watcher will decide";
                self.is_requeued = false;
                return Err(sendoff_store::error::new(
                    sendoff_store::ErrorKind::Unreachable,
                    message,
                ));
            }
            Some(_) => {}
        }
        let view = self.look()?;
        if view.submission_number == self.brief.attempt.submission {
            let behind = vec![self.allocation.rank_info().id.clone()];
            self.job.resubmit(&view, behind, hold || self.allocation.holds_successor())?;
        }
        // A cancel of this scheduler job in the meantime was meant for its successor too.
        self.current_verdict();
        Ok(true)
    }
}
