//! Grid Engine as seen from inside a job. A node may be unable to ask, so the warnings alone must do.

use std::{
    env, fs,
    path::Path,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread::sleep,
    time::{Duration, Instant},
};

use nix::unistd::getuid;
use sendoff_store::{Cause, IoContext, Result, files, notice::log, process::host};

use super::{
    client::{CLIENT, allows_requeue, configuration, requested, value},
    listing,
    outside::GridEngine,
};
use crate::{
    Allocation, AllocationState, AllocationStatus, RankInfo, Warning,
    qsub::{EndRecord, Mark, Place, duration},
};

/// Grid Engine's defaults for a queue's `notify`, and for the time between a node's reports.
const NOTIFY: Duration = Duration::from_secs(60);
const REPORT_EVERY: Duration = Duration::from_secs(40);
const LOOK_EVERY: Duration = Duration::from_secs(10);
/// The limit is counted from before the site's prolog, which may take this long.
const PROLOG: Duration = Duration::from_secs(60);

struct GridEngineAllocation {
    place: Place,
    limit: OnceLock<Option<Duration>>,
    has_told_of_kill: AtomicBool,
    suspensions_told: AtomicU64,
    looks: AtomicU64,
}

pub(crate) fn allocation() -> Result<Box<dyn Allocation>> {
    let place = Place::take::<GridEngine>()?;
    if place.rank_info.rank == 0 && place.rank_info.restarts > 0 {
        wait_for_last_start(&place)?;
    }
    let (limit, has_told_of_kill, suspensions_told, looks) = Default::default();
    Ok(Box::new(GridEngineAllocation { place, limit, has_told_of_kill, suspensions_told, looks }))
}

#[allow(clippy::disallowed_methods, reason = "it is in the node's spool")]
fn notify() -> Duration {
    let config = env::var_os("SGE_JOB_SPOOL_DIR")
        .and_then(|dir| fs::read_to_string(Path::new(&dir).join("config")).ok());
    config
        .and_then(|text| duration(text.lines().find_map(|line| line.strip_prefix("notify="))?))
        .unwrap_or(NOTIFY)
}

/// After `qmod -rj` a job starts again before its last start is even warned. That happens at its node's next report.
fn wait_for_last_start(place: &Place) -> Result<()> {
    let (path, began) = (EndRecord::path(&place.log_dir, &place.rank_info.id.id), Instant::now());
    let has_ended = || {
        EndRecord::read(&path)
            .map(|end| end.is_some_and(|end| end.start + 1 >= place.rank_info.restarts))
    };
    if !has_ended()? {
        let between_reports = configuration(&["-sconf"])
            .ok()
            .and_then(|text| duration(value(&text, "load_report_time")?));
        let patience = 2 * between_reports.unwrap_or(REPORT_EVERY) + notify();
        log(format_args!(
            "waiting up to {} s for this job's last start to end",
            patience.as_secs()
        ));
        while began.elapsed() < patience && !has_ended()? {
            sleep(Duration::from_secs(1));
        }
    }
    files::remove(&path)
}

/// What is being done to a job. `listed` is its state, which is `None` if the scheduler has not answered.
fn judge(
    listed: Option<&str>,
    is_warned: bool,
    is_near_limit: bool,
    is_leaving: bool,
    has_next_start: bool,
) -> AllocationState {
    use AllocationState::*;
    match listed {
        Some(state) if state.contains('d') || state.is_empty() => Ending(Cause::Cancelled),
        // A job that has been queued again may be running elsewhere already.
        Some(state) if state.contains('q') => Requeueing(Cause::Requeued),
        // This start's exit may be taken for the next one's, so the work goes on as a new job.
        Some(_) if has_next_start && !is_warned => Ending(Cause::Requeued),
        Some(_) if is_warned && is_near_limit => Ending(Cause::TimeLimit),
        Some(state) if is_warned && state.contains('R') => Requeueing(Cause::Requeued),
        _ if is_warned => Undecided,
        _ if is_leaving => Requeueing(Cause::Requeued),
        _ => Running,
    }
}

impl GridEngineAllocation {
    fn limit(&self) -> Option<Duration> {
        *self.limit.get_or_init(|| {
            let asked = requested(&env::var("JOB_ID").unwrap_or_default());
            let own = asked.map_or(self.place.limit, |all| {
                all.iter().find_map(|it| duration(it.strip_prefix("h_rt=")?))
            });
            let queue = format!("{}@{}", env::var("QUEUE").unwrap_or_default(), host());
            own.or_else(|| duration(value(&configuration(&["-sq", &queue]).ok()?, "h_rt")?))
        })
    }

    fn is_look_due(&self) -> bool {
        let due = self.place.elapsed().as_secs() / LOOK_EVERY.as_secs();
        self.rank_info().rank == 0 && self.looks.swap(due, SeqCst) != due
    }

    /// After `qmod -rj` on a busy node, Grid Engine forgets to stop the start that it has replaced.
    #[allow(
        clippy::disallowed_methods,
        reason = "a cached answer is soon enough, and a listing is costly"
    )]
    fn has_next_start(&self) -> bool {
        let RankInfo { id, restarts, .. } = self.rank_info();
        self.place.log_dir.join(format!("{}.start.{}", id.id, restarts + 1)).exists()
    }

    fn status(&self, listed: Option<&str>) -> AllocationStatus {
        let has = |mark| self.place.length_of(mark).is_some();
        // Time in suspension counts.
        let (limit, elapsed) = (self.limit(), self.place.elapsed());
        let is_near_limit = limit.is_some_and(|limit| {
            elapsed + PROLOG.min(limit / 10) + Duration::from_secs(2) >= limit
        });
        let state = judge(
            listed,
            has(Mark::Killed),
            is_near_limit,
            has(Mark::Requeue),
            self.has_next_start(),
        );
        AllocationStatus { state, limit, left: limit.map(|limit| limit.saturating_sub(elapsed)) }
    }
}

impl Allocation for GridEngineAllocation {
    fn rank_info(&self) -> &RankInfo {
        &self.place.rank_info
    }

    fn ask(&self) -> Result<AllocationStatus> {
        let rows = listing::list(getuid().as_raw()).ok();
        let state = rows
            .as_ref()
            .map(|rows| rows.get(&self.rank_info().id.id).map_or("", |row| &row.status.state));
        Ok(self.status(state))
    }

    fn ask_for_limit(&self) -> Result<AllocationStatus> {
        Ok(self.status(None))
    }

    /// The script's exit code does it, and that never revives a job that has been deleted.
    fn requeue(&self, hold: bool) -> Result<bool> {
        let hold_it = || CLIENT.call("qhold", &[&self.rank_info().id.id], "hold the job");
        // A job that is queued again is kept off all of its hosts but the first, perhaps for good.
        let has_other_hosts =
            self.rank_info().hosts.len() > 1 || env::var("NHOSTS").is_ok_and(|count| count != "1");
        if !self.place.may_requeue
            || has_other_hosts
            || matches!(allows_requeue(), Ok(false))
            || hold && hold_it().is_err()
        {
            return Ok(false);
        }
        let mark = self.place.mark(Mark::Requeue);
        fs::write(&mark, "").doing("write", &mark).map(|()| true)
    }

    fn take_warning(&self) -> Option<Warning> {
        if self.place.length_of(Mark::Killed).is_some()
            || self.is_look_due() && self.has_next_start()
        {
            return (!self.has_told_of_kill.swap(true, SeqCst)).then_some(Warning::Kill);
        }
        let count = self.place.length_of(Mark::Suspended)?;
        (self.suspensions_told.swap(count, SeqCst) < count).then_some(Warning::Suspension)
    }

    fn kill_wait(&self) -> Duration {
        notify()
    }

    fn cpus(&self) -> Option<u32> {
        env::var("NSLOTS").ok()?.parse().ok().filter(|_| {
            self.rank_info().world_size == 1 && env::var("NHOSTS").as_deref() == Ok("1")
        })
    }

    fn leaves_memory_unwatched(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_is_never_taken_for_less_than_it_may_be() {
        use {AllocationState::*, Cause::*};
        for (listed, is_warned, is_near_limit, is_leaving, state) in [
            (Some("dr"), true, true, true, Ending(Cancelled)),
            (Some("dRr"), false, false, false, Ending(Cancelled)),
            (Some(""), true, false, false, Ending(Cancelled)),
            (Some("r"), true, true, false, Ending(TimeLimit)),
            (Some("hRq"), true, false, false, Requeueing(Requeued)),
            (Some("Rr"), true, false, false, Requeueing(Requeued)),
            (Some("r"), true, false, false, Undecided),
            (None, true, true, true, Undecided),
            (None, false, true, true, Requeueing(Requeued)),
            (Some("S"), false, true, false, Running),
        ] {
            assert_eq!(
                judge(listed, is_warned, is_near_limit, is_leaving, false),
                state,
                "{listed:?}"
            );
        }
        let replaced =
            [Some("Rr"), Some("dRr"), None].map(|it| judge(it, false, false, false, true));
        assert_eq!(replaced, [Ending(Requeued), Ending(Cancelled), Running]);
    }
}
