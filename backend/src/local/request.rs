//! What a job's settings ask of the local queue.

use std::{ffi::OsString, time::Duration};

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use sendoff_options::BackendColumn;
use sendoff_store::{Result, error, process::host};

use super::queue::{LocalId, QueueEntry, tag};
use crate::{Launch, Settings};

pub const CPUS_VARIABLE: &str = "SENDOFF_LOCAL_CPUS";

/// Every rank is a process on this machine, so a request meant for a large cluster is refused.
const MAX_RANKS: u32 = 1024;

pub fn accept(settings: &Settings, now: i64) -> Result<()> {
    if settings.ranks() > MAX_RANKS {
        return Err(error::invalid(format!(
            "nodes times tasks_per_node is {}, and a local job runs at most {MAX_RANKS} ranks; ask for fewer",
            settings.ranks()
        )));
    }
    apply(&mut QueueEntry::default(), settings, now)
}

/// The entry for a submission, still without its id.
pub fn entry(launch: &Launch, now: i64) -> Result<QueueEntry> {
    accept(&launch.settings, now)?;
    let last = launch
        .slots
        .unwrap_or(1)
        .checked_sub(1)
        .ok_or_else(|| error::invalid("an array needs a slot"))?;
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
        return Err(error::invalid(format!(
            "{name} cannot be changed in a queued job; cancel it and submit it again"
        )));
    }
    entry.held = settings.hold.unwrap_or(entry.held);
    apply(entry, settings, now)
}

fn apply(entry: &mut QueueEntry, settings: &Settings, now: i64) -> Result<()> {
    entry.cpus = settings.cpus.unwrap_or(entry.cpus);
    entry.limit_ms = settings.timeout.as_ref().map(|limit| millis(limit.0)).or(entry.limit_ms);
    entry.max_running = settings.max_running.or(entry.max_running);
    if let Some(text) = &settings.begin {
        entry.begin = Some(begin(text, now, TimeZone::system).ok_or_else(|| {
            error::invalid(format!(
                "local jobs do not understand begin = {text:?}; write now+90, now+2hours or 2030-01-31T18:00"
            ))
        })?);
    }
    Ok(())
}

pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

fn machine_cpus(env: &[(OsString, OsString)]) -> Result<u32> {
    let given = env.iter().rfind(|(name, _)| name == CPUS_VARIABLE).map(|(_, value)| value.clone());
    match given.or_else(|| std::env::var_os(CPUS_VARIABLE)).filter(|value| !value.is_empty()) {
        None => Ok(std::thread::available_parallelism().map_or(1, |count| count.get() as u32)),
        Some(value) => value
            .to_str()
            .and_then(|text| text.parse().ok())
            .filter(|count| *count > 0)
            .ok_or_else(|| {
                error::invalid(format!(
                    "{CPUS_VARIABLE} is {value:?}; set it to a whole number above 0, or unset it"
                ))
            }),
    }
}

/// Reads a start time, in milliseconds since 1970. As for sbatch, a time with no offset is local.
pub(crate) fn begin(text: &str, now: i64, zone: impl FnOnce() -> TimeZone) -> Option<i64> {
    let lower = text.to_ascii_lowercase();
    if lower == "now" {
        return Some(now);
    }
    if let Some(delay) = lower.strip_prefix("now+") {
        let (count, unit) =
            delay.split_at(delay.find(|c: char| !c.is_ascii_digit()).unwrap_or(delay.len()));
        let seconds = match unit.trim_start() {
            "" | "second" | "seconds" => 1,
            "minute" | "minutes" => 60,
            "hour" | "hours" => 3600,
            "day" | "days" => 86_400,
            "week" | "weeks" => 604_800,
            _ => return None,
        };
        return now.checked_add(count.parse::<i64>().ok()?.checked_mul(seconds * 1000)?);
    }
    let local =
        || text.parse::<DateTime>().ok()?.to_zoned(zone()).ok().map(|time| time.timestamp());
    text.parse::<Timestamp>().ok().or_else(local).map(|time| time.as_millisecond())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn start_times() {
        let table = [
            ("now", Some(5)),
            ("now+90", Some(95)),
            ("now+2hours", Some(7205)),
            ("NOW+1Minute", Some(65)),
            ("1970-01-02", Some(82_800)),
            ("1970-01-01T02:00", Some(3600)),
            ("1970-01-01T02:00:30Z", Some(7230)),
            ("teatime", None),
            ("16:00", None),
            ("now+", None),
            ("now+-5", None),
            ("now+5é", None),
            ("now+9223372036854775807weeks", None),
        ];
        for (text, seconds) in table {
            let zone = || TimeZone::fixed(jiff::tz::offset(1));
            assert_eq!(begin(text, 5000, zone), seconds.map(|seconds| seconds * 1000), "{text}");
        }
    }
}
