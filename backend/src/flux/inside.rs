//! Flux as seen from inside a job.

#[cfg(test)]
mod properties;

use std::{
    env, process,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};

use jiff::Timestamp;
use sendoff_store::{Cause, Result, bail, err, process::host};
use signal_hook::consts::SIGALRM;

use super::{
    client::Instance,
    eventlog,
    id::FluxId,
    listing,
    render::{NODE_RANK_VARIABLE, NODE_VARIABLE, PREDECESSOR_VARIABLE, SLOT_VARIABLE},
};
use crate::{
    Allocation, AllocationState, AllocationStatus, End, RankInfo, SchedulerId, command,
    slurm::hosts,
};

/// Flux answers in milliseconds, unless its node is overloaded.
const DEADLINE: Duration = Duration::from_secs(20);

/// The Flux job that this process is a rank of, read from the environment.
pub fn allocation() -> Result<Box<dyn Allocation>> {
    let mut rank_info = rank_info(&|name| env::var(name).ok())?;
    if rank_info.local_size < rank_info.world_size {
        let resources = flux(&["job", "info", &rank_info.id.id, "R"])?;
        rank_info.hosts = hosts_in(&resources).ok_or_else(|| unreadable("nodes"))?;
        rank_info.address = host().to_owned();
    }
    // A job is listed as running for a moment after it has queued this one, and may be cancelled then.
    if let Ok(predecessor) = env::var(PREDECESSOR_VARIABLE)
        && let Ok(log) = flux(&["job", "eventlog", "--format=json", &predecessor])
        && eventlog::end(&log) == Some(End::Cancelled)
        // One that never ran was cancelled because this one has taken its place.
        && eventlog::has_started(&log)
    {
        flux(&["job", "raise", "--type=cancel", &rank_info.id.id])?;
        bail!("Flux job {predecessor}, which this one follows, was cancelled");
    }
    let (is_to_be_held, was_signalled) = Default::default();
    Ok(Box::new(FluxAllocation { rank_info, is_to_be_held, was_signalled }))
}

fn flux(words: &[&str]) -> Result<String> {
    let instance = Instance::enclosing();
    instance.answer(command::run(instance.flux()?.args(words), DEADLINE)?, "show the job")
}

fn end_of(job: &str) -> Result<Option<End>> {
    Ok(eventlog::end(&flux(&["job", "eventlog", "--format=json", job])?))
}

/// Flux signals a job before it has recorded why. Once a memo is in the log, so is all before it.
fn await_log(job: &str) -> Result<()> {
    let memo = format!("sendoff=asked-{}-{}", process::id(), Timestamp::now().as_microsecond());
    flux(&["job", "memo", job, &memo])?;
    flux(&["job", "wait-event", &format!("--match-context={memo}"), job, "memo"]).map(drop)
}

fn unreadable(what: &str) -> sendoff_store::Error {
    err!(Unreachable, "cannot read the job's {what} in Flux's answer")
}

/// How Flux is ending a job, if it is. `listed` is the first fatal exception that a listing has, and
/// `log` reads the event log, if asked to only once that is up to date.
fn judge(
    listed: Option<&str>,
    is_out_of_time: bool,
    was_signalled: bool,
    log: impl FnOnce(bool) -> Result<Option<End>>,
) -> Result<Option<End>> {
    match listed.map(eventlog::meaning) {
        Some(cancelled @ Some(End::Cancelled)) => Ok(cancelled),
        // Only the log shows a cancel that came after it, so without the log there is no answer.
        Some(first) => Ok(log(false)?.or(first)),
        // SIGALRM can even come before its exception is raised.
        None if is_out_of_time => Ok(Some(End::TimedOut)),
        None if was_signalled => log(true),
        None => Ok(None),
    }
}

struct FluxAllocation {
    rank_info: RankInfo,
    is_to_be_held: AtomicBool,
    was_signalled: AtomicBool,
}

impl FluxAllocation {
    fn status_of(&self, was_signalled: bool) -> Result<AllocationStatus> {
        let id = &self.rank_info.id.id;
        let rows = listing::parse(&flux(&["job", "list-ids", id])?)?;
        let row = rows.values().next().ok_or_else(|| unreadable("state"))?;
        let times = row.limit_and_left(Timestamp::now().as_duration().as_secs_f64());
        let (limit, left) = times.unzip();
        let end = judge(row.fatal(), left == Some(Duration::ZERO), was_signalled, |must_wait| {
            must_wait.then(|| await_log(id)).transpose()?;
            end_of(id)
        })?;
        let Some(end) = end else {
            return Ok(AllocationStatus { state: AllocationState::Running, limit, left });
        };
        self.is_to_be_held.store(end == End::Requeued { hold: true }, SeqCst);
        let cause = match end {
            End::TimedOut => Cause::TimeLimit,
            End::Preempted => Cause::Preempted,
            End::NodeFailure => Cause::NodeFailure,
            End::Requeued { .. } => Cause::Requeued,
            _ => Cause::Cancelled,
        };
        Ok(AllocationStatus { state: AllocationState::Ending(cause), limit: None, left: None })
    }
}

impl Allocation for FluxAllocation {
    fn rank_info(&self) -> &RankInfo {
        &self.rank_info
    }

    fn note_stop_signal(&self) {
        self.was_signalled.store(true, SeqCst);
    }

    fn ask(&self) -> Result<AllocationStatus> {
        let was_signalled = self.was_signalled.swap(false, SeqCst);
        self.status_of(was_signalled).inspect_err(|_| {
            // The signal is still to be explained.
            self.was_signalled.fetch_or(was_signalled, SeqCst);
        })
    }

    fn requeue(&self, _: bool) -> Result<bool> {
        Ok(false)
    }

    fn holds_successor(&self) -> bool {
        self.is_to_be_held.load(SeqCst)
    }

    fn more_stop_signals(&self) -> &'static [i32] {
        &[SIGALRM]
    }

    fn signals_only_the_supervisor(&self) -> bool {
        true
    }
}

/// The nodes in a job's `R`, its record of what was allocated.
fn hosts_in(resources: &str) -> Option<Vec<String>> {
    let mut resources: serde_json::Value = serde_json::from_str(resources).ok()?;
    let lists = resources.pointer_mut("/execution/nodelist")?.take();
    hosts::expand(&serde_json::from_value::<Vec<String>>(lists).ok()?.join(","))
}

/// The rank's place, as if the job had one node.
fn rank_info(get: &dyn Fn(&str) -> Option<String>) -> Result<RankInfo> {
    let wrong =
        |name: &str| err!("{name} is missing or malformed; let sendoff submit the job's script");
    let number =
        |name: &str| get(name).and_then(|text| text.parse::<u32>().ok()).ok_or_else(|| wrong(name));
    let id =
        get("FLUX_JOB_ID").and_then(|id| FluxId::parse(&id)).ok_or_else(|| wrong("FLUX_JOB_ID"))?;
    let socket = get("FLUX_URI").and_then(|uri| Some(uri.strip_prefix("local://")?.to_owned()));
    let world_size = number("FLUX_JOB_SIZE")?;
    let cluster = socket.map(|socket| format!("ssh://{}{socket}", host()));
    let node = get(NODE_VARIABLE).ok_or_else(|| wrong(NODE_VARIABLE));
    Ok(RankInfo {
        slot: number(SLOT_VARIABLE)?.into(),
        rank: number("FLUX_TASK_RANK")?,
        local_rank: number("FLUX_TASK_LOCAL_ID")?,
        world_size,
        local_size: world_size / number("FLUX_JOB_NNODES")?.max(1),
        node_rank: number(NODE_RANK_VARIABLE)?,
        ..RankInfo::alone(SchedulerId { id: id.to_string(), cluster }, node?)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_resources_give_the_nodes() {
        assert_eq!(hosts_in(include_str!("recorded/R.json")).unwrap(), ["n1", "n2"]);
        assert_eq!(hosts_in("[]"), None);
    }

    pub(super) fn seated(env: &str) -> Result<RankInfo> {
        rank_info(&|name| {
            env.lines()
                .find_map(|line| Some(line.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        })
    }

    #[test]
    fn a_rank_finds_its_seat() {
        let env = include_str!("recorded/environment.txt");
        let RankInfo {
            id, slot, rank, local_rank, world_size, local_size, node_rank, hosts, ..
        } = seated(env).unwrap();
        assert!(env.contains(&format!("FLUX_JOB_ID={}\n", id.id.replacen('f', "ƒ", 1))));
        assert_eq!((slot, rank, local_rank, world_size, local_size, node_rank), (7, 3, 1, 4, 2, 1));
        assert_eq!(hosts, ["n2"]);
        assert!(rank_info(&|_| None).is_err());
    }
}
