//! PBS as seen from inside a job.

use std::{
    env, fs,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use sendoff_store::{Cause, IoContext, Result, err};

use super::{
    client::{Attributes, KILL_DELAY, objects},
    listing,
    outside::Pbs,
};
use crate::{
    Allocation, AllocationState, AllocationStatus, RankInfo,
    qsub::{Mark, Place, duration},
};

const NAP: Duration = Duration::from_millis(250);
/// A nap that lasts this much too long means that the job was suspended.
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);

struct PbsAllocation {
    place: Place,
    was_signalled: AtomicBool,
    /// The milliseconds for which the job has been suspended.
    paused: Arc<AtomicU64>,
}

pub(crate) fn allocation() -> Result<Box<dyn Allocation>> {
    let (place, was_signalled, paused) =
        (Place::take::<Pbs>()?, AtomicBool::default(), Arc::<AtomicU64>::default());
    let counted = paused.clone();
    // PBS does not count time in suspension, and the time that it shows as used can be minutes old.
    let count_pauses = move || loop {
        let began = Instant::now();
        thread::sleep(NAP);
        if let Some(pause) =
            began.elapsed().checked_sub(NAP).filter(|pause| *pause >= SHORTEST_PAUSE)
        {
            counted.fetch_add(pause.as_millis() as u64, SeqCst);
        }
    };
    thread::Builder::new().spawn(count_pauses).doing("set up", Path::new("the supervisor"))?;
    Ok(Box::new(PbsAllocation { place, was_signalled, paused }))
}

/// What is being done to a job that has these attributes. Nothing in them tells of its time limit.
fn judge(job: &Attributes, has_reached_limit: bool) -> AllocationState {
    let substate = job.get("substate").and_then(|number| number.parse::<u32>().ok());
    match listing::was_deleted_by_scheduler(job) {
        Some(true) => AllocationState::Ending(Cause::Preempted),
        Some(false) => AllocationState::Ending(Cause::Cancelled),
        None if substate == Some(91) => AllocationState::Ending(Cause::Cancelled),
        // An administrator's qrerun looks the same as a preemption.
        None if matches!(substate, Some(60..=63 | 10 | 20)) => {
            AllocationState::Requeueing(Cause::Preempted)
        }
        None if has_reached_limit => AllocationState::Ending(Cause::TimeLimit),
        None => AllocationState::Running,
    }
}

impl PbsAllocation {
    fn status(&self, job: Option<&Attributes>, was_signalled: bool) -> AllocationStatus {
        let limit =
            job.map_or(self.place.limit, |job| duration(job.get("Resource_List.walltime")?));
        let used =
            self.place.elapsed().saturating_sub(Duration::from_millis(self.paused.load(SeqCst)));
        let left = limit.map(|limit| limit.saturating_sub(used));
        let has_reached_limit = was_signalled && left.is_some_and(|left| left < SHORTEST_PAUSE);
        AllocationStatus {
            state: job.map_or(AllocationState::Running, |job| judge(job, has_reached_limit)),
            limit,
            left,
        }
    }
}

impl Allocation for PbsAllocation {
    fn rank_info(&self) -> &RankInfo {
        &self.place.rank_info
    }

    fn note_stop_signal(&self) {
        self.was_signalled.store(true, SeqCst);
    }

    fn ask(&self) -> Result<AllocationStatus> {
        let (id, was_signalled) = (&self.rank_info().id.id, self.was_signalled.load(SeqCst));
        let shown = match listing::show(&[id]) {
            // A node may be unable to ask. A job that PBS is stopping has had SIGTERM.
            Err(_) if !was_signalled => return Ok(self.status(None, false)),
            shown => shown?,
        };
        let jobs = objects(&shown);
        let (_, job) =
            jobs.first().ok_or_else(|| err!(Unreachable, "PBS does not know its job {id}"))?;
        let status = self.status(Some(job), was_signalled);
        if was_signalled && status.state == AllocationState::Running {
            // A user sent the signal, so the script's exit code is its own.
            self.was_signalled.store(false, SeqCst);
            let _ = fs::remove_file(self.place.mark(Mark::Killed));
        }
        Ok(status)
    }

    fn requeue(&self, _: bool) -> Result<bool> {
        Ok(false)
    }

    fn kill_wait(&self) -> Duration {
        KILL_DELAY
    }

    fn cpus(&self) -> Option<u32> {
        env::var("NCPUS").ok()?.parse().ok().filter(|_| self.rank_info().local_size == 1)
    }

    fn leaves_memory_unwatched(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deletion_outranks_the_time_limit() {
        use {AllocationState::*, Cause::*};
        for (substate, comment, has_reached_limit, state) in [
            (
                "42",
                "Job run at noon on (n1:ncpus=2) and terminated by lab@n1",
                true,
                Ending(Cancelled),
            ),
            (
                "42",
                "Job run at noon on (n1:ncpus=2) and terminated by Scheduler@n1",
                false,
                Ending(Preempted),
            ),
            ("60", "Job run at noon on (n1:ncpus=2)", true, Requeueing(Preempted)),
            ("42", "Job run at noon on (n1:ncpus=2)", true, Ending(TimeLimit)),
            ("42", "Job run at noon on (n1:ncpus=2)", false, Running),
        ] {
            assert_eq!(
                judge(&[("substate", substate), ("comment", comment)].into(), has_reached_limit),
                state
            );
        }
    }
}
