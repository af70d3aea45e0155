//! The rows that `flux job list` prints, one JSON object a line.

use std::{collections::HashMap, path::Path, time::Duration};

use sendoff_store::{Result, err};
use serde::Deserialize;

use super::{eventlog, id::FluxId};
use crate::{End, Phase, Status};

const DEPEND: u32 = 2;
const PRIORITY: u32 = 4;
const SCHED: u32 = 8;
const RUN: u32 = 16;
const CLEANUP: u32 = 32;
const INACTIVE: u32 = 64;

pub(super) type FluxListing = HashMap<FluxId, FluxRow>;

#[derive(Clone, Debug, Deserialize)]
pub(super) struct FluxRow {
    id: FluxId,
    state: u32,
    urgency: Option<u32>,
    cwd: Option<String>,
    #[serde(default)]
    dependencies: Vec<String>,
    t_run: Option<f64>,
    /// Both are 0 for none. Without a duration, a job may still end with its instance.
    duration: Option<f64>,
    expiration: Option<f64>,
    result: Option<u32>,
    waitstatus: Option<i32>,
    exception_type: Option<String>,
    exception_severity: Option<u8>,
    exception_note: Option<String>,
}

/// A row that cannot be read is an error, since leaving it out would say that its job is gone.
pub(super) fn parse(text: &str) -> Result<FluxListing> {
    let rows =
        text.lines().filter(|line| line.starts_with('{')).map(serde_json::from_str::<FluxRow>);
    rows.map(|row| row.map(|row| (row.id, row)))
        .collect::<Result<_, _>>()
        .map_err(|why| err!(Unreachable, "cannot read Flux's list of jobs: {why}"))
}

impl FluxRow {
    /// Whether it was submitted from the script's folder, whose name is unique.
    pub fn is_beside(&self, script: &Path) -> bool {
        let folder = script.parent().and_then(Path::file_name);
        self.cwd.as_deref().is_none_or(|cwd| Path::new(cwd).file_name() == folder)
    }

    pub fn is_running(&self) -> bool {
        self.state == RUN
    }

    /// The type of the first exception that ends the job.
    pub fn fatal(&self) -> Option<&str> {
        self.exception_type.as_deref().filter(|_| self.exception_severity == Some(0))
    }

    /// The time limit and what is left of it at `now`, in seconds since 1970. Flux gives only the
    /// time at which the job ends, and takes its nodes' clocks to agree.
    pub fn limit_and_left(&self, now: f64) -> Option<(Duration, Duration)> {
        let end = self.expiration.filter(|end| *end > 0.0)?;
        let limit = self.duration.filter(|limit| *limit > 0.0).unwrap_or(end - self.t_run?);
        let span = |seconds: f64| Duration::from_millis((seconds * 1000.0).round() as u64);
        Some((span(limit), span(end - now)))
    }

    pub fn status(&self) -> Status {
        let fatal = self.fatal();
        let is_held = self.urgency == Some(0);
        let waiting = if is_held { Phase::Held } else { Phase::Pending };
        let (phase, state) = match (self.state, self.result) {
            (DEPEND, _) => (waiting, "DEPEND"),
            (PRIORITY, _) => (waiting, "PRIORITY"),
            (SCHED, _) => (waiting, "SCHED"),
            (RUN, _) => (Phase::Active, "RUN"),
            (CLEANUP, _) => (Phase::Active, "CLEANUP"),
            (INACTIVE, Some(1)) => (Phase::Ended(End::Exited(0)), "COMPLETED"),
            (INACTIVE, Some(4)) => (Phase::Ended(End::Cancelled), "CANCELED"),
            (INACTIVE, Some(8)) => (Phase::Ended(End::TimedOut), "TIMEOUT"),
            (INACTIVE, _) => {
                let end = fatal.and_then(eventlog::meaning).unwrap_or_else(|| self.own_end());
                (Phase::Ended(end), "FAILED")
            }
            _ => (Phase::Active, "UNKNOWN"),
        };
        let note = self.exception_note.as_deref().filter(|note| !note.is_empty());
        let reason = match (fatal, phase) {
            (Some(kind), _) => Some(note.unwrap_or(kind).to_owned()),
            (None, Phase::Held) => Some("held".to_owned()),
            (None, _) => Some(self.dependencies.join(", ")).filter(|text| !text.is_empty()),
        };
        Status { phase, state: state.to_owned(), reason, restarts: None }
    }

    fn own_end(&self) -> End {
        match self.t_run.and(self.waitstatus).map(|status| (status & 0x7f, status >> 8)) {
            None => End::NeverStarted,
            Some((0, code)) => End::Exited(code),
            Some((signal, _)) => End::Exited(128 + signal),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Phase::*, *};

    #[test]
    fn each_recorded_job_is_understood() {
        let listing = parse(include_str!("recorded/list.jsonl")).unwrap();
        let table = [
            ("held", Held, "SCHED", "held"),
            ("held-behind", Held, "DEPEND", "held"),
            ("behind", Pending, "DEPEND", "after-finish="),
            ("running", Active, "RUN", ""),
            ("completed", Ended(End::Exited(0)), "COMPLETED", ""),
            ("exit-3", Ended(End::Exited(3)), "FAILED", ""),
            ("killed", Ended(End::Exited(137)), "FAILED", ""),
            ("no-program", Ended(End::Exited(127)), "FAILED", "task 0"),
            ("too-large", Ended(End::NeverStarted), "FAILED", "unsatisfiable"),
            ("cancelled", Ended(End::Cancelled), "CANCELED", "cancel"),
            ("timed-out", Ended(End::TimedOut), "TIMEOUT", "resource allocation expired"),
            ("preempted", Ended(End::Preempted), "FAILED", "preempt"),
            ("requeued", Ended(End::Requeued { hold: true }), "FAILED", "sendoff"),
        ];
        assert_eq!(listing.len(), table.len());
        for (folder, phase, state, reason) in table {
            let script = Path::new(folder).join("job.sh");
            let status = listing.values().find(|row| row.is_beside(&script)).unwrap().status();
            assert_eq!((status.phase, &*status.state), (phase, state), "{folder}");
            let said = status.reason.unwrap_or_default();
            assert!(said.starts_with(reason) && said.is_empty() == reason.is_empty(), "{said}");
        }
    }

    #[test]
    fn the_time_left_is_read() {
        let listing = parse(include_str!("recorded/list.jsonl")).unwrap();
        let row =
            |name| listing.values().find(|row| row.is_beside(&Path::new(name).join("job.sh")));
        let (running, seconds) = (row("running").unwrap(), Duration::from_secs);
        for (from_the_end, left) in [(-70.0, 70), (1.0, 0)] {
            let now = running.expiration.unwrap() + from_the_end;
            assert_eq!(running.limit_and_left(now), Some((seconds(100), seconds(left))));
        }
        assert_eq!(row("completed").unwrap().limit_and_left(5.0), None);
    }

    #[test]
    fn the_unknown_ends_no_job() {
        let listing = parse("a site's banner\n{\"id\": 7, \"state\": 128}\n").unwrap();
        assert_eq!(listing[&FluxId(7)].status().phase, Active);
        assert!(parse("{\"id\": 7, \"sta").is_err());
    }

    #[test]
    fn fuzz_the_listing() {
        let rows: Vec<&str> = include_str!("recorded/list.jsonl").lines().collect();
        sendoff_testing::fuzz(&rows, 0, |text| {
            for row in parse(text).iter().flat_map(FluxListing::values) {
                assert_eq!(matches!(row.status().phase, Ended(_)), row.state == INACTIVE);
                row.limit_and_left(1.8e9);
            }
        });
    }
}
