//! A supervisor's life, from its start by the job's script to its exit code.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use sendoff_backend::{AllocationState, tree};
use sendoff_job::{NextStep, StoredJob};
use sendoff_store::{Cause, Ending, Entry, Failure, Folder, Result, bail, err, files};
use signal_hook::consts::SIGTERM;

use super::{
    admission::{Admission, Candidate},
    conclusion::{exit_code, failure_delay},
    link::{self, Link},
    policy::PolicyEvent,
    state::{Supervisor, TICK, log_if_failed},
    worker,
};
use crate::{FromTask, memory, signals::Signals, wire::ToTask};

pub(crate) fn main(args: &[String]) -> Result<i32> {
    let (mut signals, started) = (Signals::install()?, Instant::now());
    tree::adopt_orphans();
    let [folder, id, batch, first, script] = args else {
        bail!("a supervisor cannot be started with {args:?}");
    };
    let job = &StoredJob::open(&Folder::new(Path::new(folder))?, id.parse()?)?;
    files::never_make(job.dir());
    let allocation = job.spec.backend.allocation(&job.folder, &job.paths)?;
    signals.adapt_to(&*allocation)?;
    let rank_info = allocation.rank_info();
    // The scheduler made it, with the submitter's umask.
    files::protect(&job.scheduler_log(&rank_info.id.id));
    let (units, slot) = (&job.batch(batch)?.units, rank_info.slot);
    let index = job.unit_in_slot(&*job.batch(batch)?, first, slot);
    let index = index.ok_or_else(|| err!("job {id} has no slot {slot} after {first}"))?;
    job.note_enclosing_job(&rank_info.id, script);
    let listening = link::listen(rank_info);
    let link = listening.as_ref().and_then(|socket| Some(socket.local_addr().ok()?.port()));
    let (view, attempt) =
        match (Candidate { job, index, batch, script, rank_info, link }).admit(&signals)? {
            Admission::Run(admitted) => *admitted,
            Admission::Leave(code) => return Ok(code),
        };
    if rank_info.rank == 0 {
        // The first of several successors also finds the units that could leave no marker.
        let leads_successors = job.batch(batch)?.follows.is_some() && units.get(0) == Some(index);
        log_if_failed(job.take_up_interrupted(index, leads_successors));
    }
    let link = Link::new(&attempt, rank_info.rank, listening);
    let mut supervisor = Supervisor::new(job, (view, attempt), allocation, (signals, started))?;
    supervisor.link = link;
    supervisor.run()
}

impl Supervisor<'_> {
    fn run(mut self) -> Result<i32> {
        if self.setup.attempt.number > 1 {
            self.log_start = files::length(&self.error_log()).unwrap_or(0);
            self.record(Entry::LogStart { offset: self.log_start });
        }
        // A cancel that did not see the attempt begin is seen here, before the task starts.
        self.step(Duration::ZERO);
        let (stopped, mut may_be_secondary) = (self.policy.cause().map(Ending::Interrupted), false);
        let ran = match stopped.or_else(|| self.run_prologs().err()) {
            Some(ending) => Ok(ending),
            None if self.job.is_packed() => worker::run(&mut self),
            None => self.run_task(&mut may_be_secondary),
        };
        tree::kill_all();
        self.processes.clear();
        self.remove_usage();
        self.conclude(ran.unwrap_or_else(Ending::launch_failure), may_be_secondary)
    }

    /// Runs a job's one process. The flag is set if its failure may follow from another rank's.
    fn run_task(&mut self, may_be_secondary: &mut bool) -> Result<Ending> {
        self.processes.push(self.start_process(0)?);
        let (attempt, rank) = (self.setup.attempt.number, self.setup.rank.rank);
        let mut has_panicked = false;
        let own = loop {
            for (_, message) in self.step(TICK) {
                match message {
                    FromTask::Saved => self.record(Entry::Checkpoint),
                    FromTask::AskIfSignalled => {
                        let answer = self.may_have_signalled_the_command();
                        self.tell_all(ToTask::Answered(answer));
                    }
                    FromTask::StepStopped => self.ask_and_handle(),
                    // The notice has been the steps' SIGTERM, and a second could break into their save.
                    FromTask::SignalSteps(SIGTERM)
                        if self.policy.state() == AllocationState::Notice => {}
                    FromTask::SignalSteps(signal) => {
                        log_if_failed(self.allocation.signal_steps(signal));
                    }
                    FromTask::ConnectionLost => *may_be_secondary = true,
                    // A panic is reported before it unwinds, and so before it closes any connection.
                    FromTask::Panicked(_) if self.setup.attempt.world_size > 1 && !has_panicked => {
                        has_panicked = true;
                        *may_be_secondary |=
                            !self.unit.claim_first_panic(attempt, rank).unwrap_or(true);
                    }
                    _ => {}
                }
            }
            if let Some(ending) = self.processes[0].ending() {
                break ending;
            }
        };
        if own == Ending::Completed || files::exists(&self.unit.result(attempt, rank))? {
            return Ok(Ending::Completed);
        }
        Ok(self.forced.take().map_or(own, Ending::Failed))
    }

    /// Returns the exit code. Only rank 0's can be other than 0, or the rest would be killed early.
    pub fn conclude(mut self, own: Ending, may_be_secondary: bool) -> Result<i32> {
        let (usage, attempt) = (memory::usage(), self.setup.attempt.clone());
        // An outcome or a requeue from here would hit the attempt that has taken over.
        let seen = self.look().ok();
        if seen.as_ref().is_some_and(|view| self.is_superseded(view)) {
            self.record(Entry::End { ending: Ending::Interrupted(Cause::NodeFailure), usage });
            return Ok(1);
        }
        let delay = |ending: &Ending| failure_delay(ending, may_be_secondary);
        // The order is settled before judging, which asks the scheduler and so can take any time.
        let is_first =
            attempt.world_size > 1 && own != Ending::Completed && self.is_first_after(delay(&own));
        let mut ending = self.judge(own);
        match attempt.world_size {
            1 => self.run_epilogs(&ending),
            _ => ending = self.join_ranks(ending.clone(), delay(&ending), is_first)?,
        }
        if self.is_leader()
            && ending == Ending::Interrupted(Cause::Signal)
            && self.allocation.was_aborted()
        {
            let message = "a rank aborted the job, as MPI_Abort does, or was killed; see its log";
            ending = Ending::Failed(Failure::Task { chain: vec![message.into()] });
        }
        if !(self.is_leader() && self.policy.is_undecided(&ending)) {
            self.record(Entry::End { ending: ending.clone(), usage });
        }
        if !self.is_leader() {
            self.leave_ranks();
            return Ok(0);
        }
        // A lone rank that completes has waited for nothing since it looked.
        let is_prompt = ending == Ending::Completed
            && attempt.world_size == 1
            && self.epilog_allowance().is_zero();
        let view = seen.filter(|_| is_prompt).map_or_else(|| self.look(), Ok)?;
        let (failure, view) = match self.job.next_step(&view, attempt.number, &ending)? {
            NextStep::Finish(failure) => (failure, view),
            NextStep::Again if self.requeue(&ending)? => return Ok(1),
            NextStep::Again => (Some(Failure::Cancelled), self.look()?),
        };
        if view.submission.run == attempt.run {
            if failure.is_none() && self.job.is_array() && !self.job.is_packed() {
                self.unit.remove_empty(attempt.generation, &view.listing);
            }
            self.job.commit(&view, failure.clone())?;
            self.unmark_interrupted();
            if view.submission_number != attempt.submission {
                self.job.cancel_if_unwanted(view.index)?;
            }
            log_if_failed(self.job.tell_dependents_of(view.index));
        }
        Ok(exit_code(failure.as_ref()))
    }

    /// This rank's ending, given its task's own and whatever is stopping the job.
    fn judge(&mut self, own: Ending) -> Ending {
        if own != Ending::Completed {
            // The task's subprocess may have had a signal that is still on its way here.
            self.looks.last = None;
            self.step(Duration::ZERO);
            // A signal can also outrun the scheduler's own record of why it was sent.
            if matches!(self.policy.cause(), None | Some(Cause::Signal)) {
                self.ask_and_handle();
            }
            self.handle_signals();
            if own == Ending::Interrupted(Cause::Yielded) && self.may_have_been_warned() {
                self.handle(PolicyEvent::Warned);
            }
        }
        self.policy.judge(own)
    }
}
