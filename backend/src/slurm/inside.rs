//! Slurm as seen from inside a job.

#[cfg(test)]
mod properties;

use std::{
    env,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket},
    sync::OnceLock,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};

use jiff::Timestamp;
use sendoff_store::{
    Cause, ErrorKind, Folder, JobDir, Result, bail, err, job_dir::scheduler_log, process::host,
};

use super::{
    hosts, parse,
    render::CLUSTER_VARIABLE,
    shared_calls::{self, SharedCalls},
    step_log::StepLog,
};
use crate::{Allocation, AllocationState, AllocationStatus, RankInfo, SchedulerId, Span};

/// Slurm ends a job that has no limit after a year.
const NO_LIMIT: Duration = Duration::from_secs(365 * 86_400);

const DEFAULT_KILL_WAIT: Duration = Duration::from_secs(30);

/// The Slurm job that this process is a rank of, read from the environment.
pub fn allocation(folder: &Folder, job: &JobDir) -> Result<Box<dyn Allocation>> {
    let rank_info = rank_info(&|name| env::var(name).ok(), host())?;
    let step_log =
        StepLog::new(scheduler_log(&job.log_dir(), &rank_info.id.id), rank_info.restarts);
    let calls =
        SharedCalls { folder: folder.clone(), job: job.clone(), id: rank_info.id.id.clone() };
    let (noticed, ended, overtime, is_held) = Default::default();
    Ok(Box::new(SlurmAllocation { rank_info, calls, noticed, ended, overtime, is_held, step_log }))
}

struct SlurmAllocation {
    rank_info: RankInfo,
    calls: SharedCalls,
    /// The PreemptTime of the notice that began a grace time.
    noticed: OnceLock<String>,
    /// Once Slurm has ended the job as preempted or timed out, not even a cancel changes its row.
    ended: OnceLock<AllocationStatus>,
    overtime: OnceLock<Duration>,
    /// As of the last answer.
    is_held: AtomicBool,
    step_log: StepLog,
}

impl SlurmAllocation {
    fn status(&self, is_urgent: bool) -> Result<AllocationStatus> {
        if let Some(ended) = self.ended.get() {
            return Ok(*ended);
        }
        let logged = is_urgent.then(|| self.step_log.length());
        let row = self.calls.own_row(is_urgent)?;
        let may_be_a_cancel = || self.step_log.may_be_a_cancel();
        let Some(mut status) =
            status_of(&row, self.rank_info.restarts, &self.noticed, &may_be_a_cancel)
        else {
            bail!(Unreachable, "squeue does not tell the state of job {}", self.rank_info.id);
        };
        self.is_held.store(shared_calls::is_held(&row), SeqCst);
        // The gang scheduler preempts without setting PreemptTime, so that only the log tells.
        status.state = match status.state {
            AllocationState::Requeueing(Cause::Requeued)
                if self.step_log.tells_of_a_preemption() =>
            {
                AllocationState::Requeueing(Cause::Preempted)
            }
            AllocationState::Ending(Cause::Cancelled)
                if row.starts_with("COMPLETING") && self.step_log.will_tell_of_a_preemption() =>
            {
                AllocationState::Ending(Cause::Preempted)
            }
            state => state,
        };
        match status.state {
            AllocationState::Running | AllocationState::Notice => {
                logged.into_iter().for_each(|length| self.step_log.skip_to(length))
            }
            AllocationState::Ending(Cause::Preempted | Cause::TimeLimit) => {
                _ = self.ended.set(status)
            }
            _ => {}
        }
        Ok(status)
    }
}

impl Allocation for SlurmAllocation {
    fn rank_info(&self) -> &RankInfo {
        &self.rank_info
    }

    fn ask(&self) -> Result<AllocationStatus> {
        self.status(true)
    }

    /// A Slurm that does not give the end time has no rate limit, and turns burden the file server.
    fn ask_for_limit(&self) -> Result<AllocationStatus> {
        self.status(false)
    }

    fn limit_at_start(&self) -> Option<AllocationStatus> {
        limit_in(&|name| env::var(name).ok(), Timestamp::now().as_second())
    }

    fn overtime(&self) -> Result<Duration> {
        let overtime = self.overtime.get().copied().map_or_else(|| self.calls.overtime(), Ok)?;
        Ok(*self.overtime.get_or_init(|| overtime))
    }

    fn was_aborted(&self) -> bool {
        self.step_log.tells_of_a_failed_rank()
    }

    fn was_cancelled_first(&self) -> bool {
        self.step_log.tells_of_a_cancel()
    }

    fn signals_only_the_supervisor(&self) -> bool {
        self.is_batch_step()
    }

    fn is_batch_step(&self) -> bool {
        env::var_os("SLURM_STEP_NODELIST").is_none()
    }

    fn signal_steps(&self, signal: i32) -> Result<()> {
        self.calls.signal_steps(signal)
    }

    fn may_have_had_steps(&self) -> bool {
        self.is_batch_step() && self.calls.next_step().ok() != Some(0)
    }

    fn kill_wait(&self) -> Duration {
        self.calls.kill_wait().unwrap_or(DEFAULT_KILL_WAIT)
    }

    fn cpus(&self) -> Option<u32> {
        let count = |name| env::var(name).ok()?.parse::<u32>().ok();
        let of_the_node = || count("SLURM_CPUS_ON_NODE")?.checked_div(self.rank_info.local_size);
        count("SLURM_CPUS_PER_TASK").or_else(of_the_node)
    }

    fn holds_successor(&self) -> bool {
        self.is_held.load(SeqCst)
    }

    fn requeue(&self, hold: bool) -> Result<bool> {
        match self.calls.requeue(hold) {
            Err(refusal) if refusal.kind() == ErrorKind::Refused => {
                sendoff_store::info!("{refusal}");
                Ok(false)
            }
            asked => asked.map(|()| true),
        }
    }
}

/// The limit by the variables that Slurm sets from 23.02 on. `now` is this node's time.
fn limit_in(get: &dyn Fn(&str) -> Option<String>, now: i64) -> Option<AllocationStatus> {
    let time = |name| get(name)?.parse::<i64>().ok();
    let (start, end) = (time("SLURM_JOB_START_TIME")?, time("SLURM_JOB_END_TIME")?);
    let until_the_end =
        |from: i64| Duration::from_secs(end.saturating_sub(from).try_into().unwrap_or(0));
    // Slurm's limits are whole minutes, and in a grace time the end is the preemption's.
    let limit =
        Some(until_the_end(start)).filter(|limit| limit.as_secs() % 60 == 0 && !limit.is_zero())?;
    let limit = Some(limit).filter(|limit| *limit < NO_LIMIT);
    let left = limit.map(|limit| limit.min(until_the_end(now)));
    Some(AllocationStatus { state: AllocationState::Running, limit, left })
}

/// What a row of [`shared_calls::FIELDS`] means to the attempt that started after `restarts` requeues.
///
/// A cancel and a preemption share one row. If it `may_be_a_cancel`, that row is `Undecided`.
fn status_of(
    row: &str,
    restarts: u32,
    noticed: &OnceLock<String>,
    may_be_a_cancel: &dyn Fn() -> bool,
) -> Option<AllocationStatus> {
    let [state, reason, count, preempt_time, end_time, limit, left] = parse::fields(row)?;
    let requeued = count.parse::<u32>().ok()? > restarts;
    let preempted = preempt_time.parse::<u64>().is_ok_and(|time| time > 0);
    let explained = match reason {
        "TimeLimit" => Some(Cause::TimeLimit),
        "NodeDown" => Some(Cause::NodeFailure),
        _ => None,
    };
    let requeueing = AllocationState::Requeueing(match preempted {
        true => Cause::Preempted,
        false => explained.unwrap_or(Cause::Requeued),
    });
    let state = match state {
        "CANCELLED" => AllocationState::Ending(Cause::Cancelled),
        _ if requeued => requeueing,
        "PENDING" | "EXPEDITING" | "REQUEUED" | "REQUEUE_FED" | "REQUEUE_HOLD" | "SPECIAL_EXIT" => {
            requeueing
        }
        "PREEMPTED" => AllocationState::Ending(Cause::Preempted),
        "TIMEOUT" | "DEADLINE" => AllocationState::Ending(Cause::TimeLimit),
        "NODE_FAIL" | "BOOT_FAIL" => AllocationState::Ending(Cause::NodeFailure),
        "COMPLETED" | "FAILED" | "OUT_OF_MEMORY" => AllocationState::Ending(Cause::Signal),
        // The end of the grace time sets PreemptTime anew. A cancel leaves it as the notice had it,
        // which equals EndTime if both fell in one second.
        "COMPLETING"
            if preempted
                && preempt_time == end_time
                && noticed.get().is_none_or(|time| time != preempt_time) =>
        {
            match noticed.get().is_none() && may_be_a_cancel() {
                true => AllocationState::Undecided,
                false => AllocationState::Ending(Cause::Preempted),
            }
        }
        "COMPLETING" => AllocationState::Ending(explained.unwrap_or(Cause::Cancelled)),
        _ if preempted => AllocationState::Notice,
        _ => AllocationState::Running,
    };
    if state == AllocationState::Notice && preempt_time != end_time {
        noticed.get_or_init(|| preempt_time.to_owned());
    }
    let duration =
        |text: &str| text.parse().ok().map(|Span(time)| time).filter(|time| *time < Duration::MAX);
    let limit = duration(limit);
    // Past the limit, what is left prints as INVALID.
    let left = duration(left).or((left == "INVALID" && limit.is_some()).then_some(Duration::ZERO));
    Some(AllocationStatus { state, limit, left })
}

fn rank_info(get: &dyn Fn(&str) -> Option<String>, host: &str) -> Result<RankInfo> {
    let wrong =
        |name: &str| err!("{name} is missing or malformed; submit the job's script with sbatch");
    let text = |name: &str| get(name).ok_or_else(|| wrong(name));
    let number = |name: &str| text(name)?.parse::<u32>().map_err(|_| wrong(name));

    // One element's own id is also the whole array's.
    let (id, slot) = match get("SLURM_ARRAY_TASK_ID") {
        Some(_) => {
            let slot = number("SLURM_ARRAY_TASK_ID")?;
            (format!("{}_{slot}", number("SLURM_ARRAY_JOB_ID")?), slot)
        }
        None => (number("SLURM_JOB_ID")?.to_string(), 0),
    };
    let node = get("SLURMD_NODENAME").unwrap_or_else(|| host.to_owned());
    let mut rank_info = RankInfo {
        restarts: number("SLURM_RESTART_COUNT").unwrap_or(0),
        slot: slot.into(),
        ..RankInfo::alone(SchedulerId { id, cluster: get(CLUSTER_VARIABLE) }, node.clone())
    };
    if let Some(nodes) = get("SLURM_STEP_NODELIST") {
        rank_info.hosts = hosts::expand(&nodes).ok_or_else(|| wrong("SLURM_STEP_NODELIST"))?;
        rank_info.rank = number("SLURM_PROCID")?;
        rank_info.local_rank = number("SLURM_LOCALID")?;
        rank_info.world_size = number("SLURM_STEP_NUM_TASKS")?;
        rank_info.node_rank = number("SLURM_NODEID")?;
        let mut place = rank_info.node_rank;
        // A heterogeneous step lists its nodes and their counts by name, but numbers them by component.
        let group = |group: u32| get(&format!("SLURM_JOB_NODELIST_HET_GROUP_{group}"));
        let groups: Vec<String> = (0..).map_while(group).collect();
        if !groups.is_empty() {
            place =
                rank_info.hosts.iter().position(|host| *host == node).map_or(place, |at| at as u32);
            rank_info.hosts = hosts::expand(&groups.join(","))
                .ok_or_else(|| wrong("SLURM_JOB_NODELIST_HET_GROUP_0"))?;
        }
        let counts = "SLURM_STEP_TASKS_PER_NODE";
        rank_info.local_size =
            hosts::count_at(&text(counts)?, place).ok_or_else(|| wrong(counts))?;
    }

    // A node's name need not resolve. Its address on the route to srun needs no lookup, but is a
    // loopback one where a host resolves its own name to that.
    let routed =
        get("SLURM_LAUNCH_NODE_IPADDR").and_then(|srun| address_towards(srun.parse().ok()?));
    let named = node.split('.').next() == host.split('.').next();
    rank_info.address = match routed.unwrap_or(Ipv4Addr::LOCALHOST.into()) {
        address if address.is_loopback() && named && rank_info.hosts.len() > 1 => node,
        address => address.to_string(),
    };
    Ok(rank_info)
}

/// Connecting a UDP socket picks a route, and sends nothing.
fn address_towards(peer: IpAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((peer, 9)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::AllocationState::*;

    fn read(row: &str) -> AllocationStatus {
        status_of(&row.replace('|', "\x1f"), 1, &OnceLock::new(), &|| false).unwrap()
    }

    #[test]
    fn a_cancel_in_the_second_of_the_notice_is_a_cancel() {
        let noticed = OnceLock::new();
        let state = |row: &str| {
            let row = format!("{row}|UNLIMITED|UNLIMITED|").replace('|', "\x1f");
            status_of(&row, 0, &noticed, &|| false).unwrap().state
        };
        assert_eq!(state("RUNNING|None|0|100|105"), Notice);
        assert_eq!(state("COMPLETING|None|0|100|100"), Ending(Cause::Cancelled));
        assert_eq!(state("COMPLETING|None|0|105|105"), Ending(Cause::Preempted));
    }

    #[test]
    fn one_row_says_why_the_job_was_stopped() {
        for (row, state) in [
            ("RUNNING|None|1|N/A|900", Running),
            ("SUSPENDED|None|1|N/A|900", Running),
            ("RUNNING|None|1|100|105", Notice),
            ("SIGNALING|None|1|100|105", Notice),
            ("COMPLETING|None|2|100|NONE", Requeueing(Cause::Preempted)),
            ("COMPLETING|None|1|105|105", Ending(Cause::Preempted)),
            ("COMPLETING|None|2|N/A|NONE", Requeueing(Cause::Requeued)),
            ("COMPLETING|TimeLimit|1|N/A|900", Ending(Cause::TimeLimit)),
            ("COMPLETING|None|1|N/A|103", Ending(Cause::Cancelled)),
            ("COMPLETING|None|1|100|103", Ending(Cause::Cancelled)),
            ("COMPLETING|NodeDown|1|N/A|103", Ending(Cause::NodeFailure)),
            ("PENDING|BeginTime|2|N/A|N/A", Requeueing(Cause::Requeued)),
            ("REQUEUE_FED|None|1|N/A|900", Requeueing(Cause::Requeued)),
            ("RUNNING|None assigned|1|None|Unknown", Running),
            ("RUNNING|None|2|N/A|900", Requeueing(Cause::Requeued)),
            ("CANCELLED|BeginTime|2|100|103", Ending(Cause::Cancelled)),
            ("PREEMPTED|None|1|105|105", Ending(Cause::Preempted)),
            ("TIMEOUT|TimeLimit|1|N/A|900", Ending(Cause::TimeLimit)),
        ] {
            assert_eq!(
                read(&format!("{row}|UNLIMITED|UNLIMITED|")),
                AllocationStatus { state, limit: None, left: None },
                "{row}"
            );
        }
    }

    #[test]
    fn the_time_left_is_read() {
        for (times, limit, left) in [("1-00:00:00|59:58", 86_400, 3598), ("1:00|INVALID", 60, 0)] {
            let status = read(&format!("RUNNING|None|1|N/A|900|{times}|"));
            assert_eq!(
                [status.limit, status.left],
                [limit, left].map(|s| Some(Duration::from_secs(s)))
            );
        }
    }

    pub(super) fn seated(env: &str) -> Result<RankInfo> {
        let get = |name: &str| {
            let name = format!("{}=", name.strip_prefix("SLURM_").unwrap_or(name));
            env.split_whitespace().find_map(|pair| Some(pair.strip_prefix(&name)?.to_owned()))
        };
        rank_info(&get, "vm")
    }

    #[test]
    fn a_rank_finds_its_seat() {
        let rank_info = seated(
            "JOB_ID=9 ARRAY_JOB_ID=7 ARRAY_TASK_ID=3 RESTART_COUNT=2 SLURMD_NODENAME=n2 STEP_NODELIST=n[1-2] \
             PROCID=3 LOCALID=1 NODEID=1 STEP_NUM_TASKS=4 STEP_TASKS_PER_NODE=2(x2) LAUNCH_NODE_IPADDR=127.0.0.1",
        );
        let RankInfo { id, restarts, slot, rank, local_size, hosts, address, .. } =
            rank_info.unwrap();
        assert_eq!((&*id.id, restarts, slot, rank, local_size), ("7_3", 2, 3, 3, 2));
        assert_eq!((hosts.join(" "), &*address), ("n1 n2".into(), "127.0.0.1"));

        let mixed = seated(
            "JOB_ID=9 STEP_NODELIST=n[1-2],w1 JOB_NODELIST_HET_GROUP_0=w1 JOB_NODELIST_HET_GROUP_1=n[1-2] \
             PROCID=0 LOCALID=0 NODEID=0 STEP_NUM_TASKS=5 STEP_TASKS_PER_NODE=2(x2),1 SLURMD_NODENAME=w1",
        );
        let RankInfo { hosts, local_size, .. } = mixed.unwrap();
        assert_eq!((hosts.join(" "), local_size), ("w1 n1 n2".into(), 1));

        let stepless = seated("JOB_ID=9 SLURMD_NODENAME=n1 NTASKS=8").unwrap();
        assert_eq!((stepless.world_size, stepless.hosts), (1, vec!["n1".into()]));
        assert!(seated("").is_err());
    }
}
