//! What a job's settings ask of the local queue.

use std::{ffi::OsString, time::Duration};

use sendoff_options::BackendColumn;
use sendoff_store::{Result, bail, err, process::host};

use super::queue::{LocalId, QueueEntry, tag};
use crate::{Launch, Settings, start_time};

pub const CPUS_VARIABLE: &str = "SENDOFF_LOCAL_CPUS";

/// Every rank is a process on this machine, so a request meant for a large cluster is refused.
const MAX_RANKS: u32 = 1024;

pub fn accept(settings: &Settings, now: i64) -> Result<()> {
    let (ranks, components) = (settings.ranks(), settings.each_component());
    if settings.is_stepless() && (components.len() > 1 || settings.nodes > Some(1)) {
        bail!("a script, or a job with no_srun, has one node here; set nodes to 1, or use Slurm");
    }
    if ranks > MAX_RANKS {
        bail!(
            "nodes times tasks_per_node is {ranks}, and a local job runs at most {MAX_RANKS} ranks; ask for fewer"
        );
    }
    apply(&mut QueueEntry::default(), settings, now)
}

/// The entry for a submission, still without its id.
pub fn entry(launch: &Launch, now: i64) -> Result<QueueEntry> {
    accept(&launch.settings, now)?;
    let last = launch.slots.unwrap_or(1).checked_sub(1);
    let last = last.ok_or_else(|| err!("an array needs a slot"))?;
    let parents = launch.after.iter().filter(|parent| parent.cluster.as_deref() == Some(host()));
    let mut entry = QueueEntry {
        tag: tag(&launch.script),
        array: launch.slots.is_some(),
        last,
        cpus: 1,
        ranks: launch.settings.ranks(),
        of: machine_cpus(&launch.env)?,
        after: parents.filter_map(|parent| LocalId::parse(&parent.id)).collect(),
        no_requeue: launch.settings.forbids_requeue(),
        held: launch.settings.is_held(),
        ..QueueEntry::default()
    };
    apply(&mut entry, &launch.settings, now)?;
    if launch.settings.is_heterogeneous() {
        // The queue counts alike for every rank, so it is given their mean.
        let cpus = |own: &Settings| u64::from(own.cpus.unwrap_or(1)) * u64::from(own.ranks());
        let all: u64 = launch.settings.each_component().iter().map(cpus).sum();
        entry.cpus = all.div_ceil(entry.ranks.into()).try_into().unwrap_or(u32::MAX);
    }
    Ok(entry)
}

pub fn update(entry: &mut QueueEntry, settings: &Settings, now: i64) -> Result<()> {
    if let Some(name) = BackendColumn::Local.not_updatable(settings).first() {
        bail!(
            "{name} cannot be changed in a queued job; cancel it, and restart it with that option"
        );
    }
    entry.held = settings.hold.unwrap_or(entry.held);
    apply(entry, settings, now)
}

fn apply(entry: &mut QueueEntry, settings: &Settings, now: i64) -> Result<()> {
    entry.cpus = settings.cpus.unwrap_or(entry.cpus);
    if settings.is_stepless() {
        entry.cpus = entry.cpus.saturating_mul(settings.tasks());
    }
    entry.limit_ms = settings.timeout.as_ref().map(|limit| millis(limit.0)).or(entry.limit_ms);
    entry.max_running = settings.max_running.or(entry.max_running);
    if let Some(text) = &settings.begin {
        entry.begin = Some(start_time::resolve("local", text, now)?);
    }
    Ok(())
}

pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

fn machine_cpus(env: &[(OsString, OsString)]) -> Result<u32> {
    let given = env.iter().rfind(|(name, _)| name == CPUS_VARIABLE).map(|(_, value)| value.clone());
    let Some(value) =
        given.or_else(|| std::env::var_os(CPUS_VARIABLE)).filter(|value| !value.is_empty())
    else {
        return Ok(std::thread::available_parallelism().map_or(1, |count| count.get() as u32));
    };
    match value.to_str().map(str::parse) {
        Some(Ok(count @ 1..)) => Ok(count),
        _ => {
            Err(err!("{CPUS_VARIABLE} is {value:?}; set it to a whole number above 0, or unset it"))
        }
    }
}
