//! One message of jobcomp/kafka, in the layout up to Slurm 26.05 or in that of 26.11.

use jiff::{Timestamp, civil::DateTime, tz::Offset};
use serde::Deserialize;

use crate::{HoldNews, slurm::parse::SlurmId};

/// Slurm's number for "none".
const NO_VAL: u32 = 0xffff_fffe;
/// Longer reasons are cut.
const REASON_CHARS: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct KafkaRecord {
    pub subject: SlurmId,
    pub owner: u32,
    pub hold: Option<HoldNews>,
}

#[derive(Deserialize)]
struct Fields {
    jobid: u32,
    user_id: u32,
    event: Option<String>,
    state: Option<String>,
    state_reason: Option<String>,
    cluster: Option<String>,
    restart_cnt: Option<u32>,
    array_job_id: Option<u32>,
    array_task_id: Option<u32>,
    het_job_id: Option<u32>,
    #[serde(rename = "@event_time")]
    time: Option<serde_json::Value>,
    #[serde(rename = "@submit")]
    submitted: Option<serde_json::Value>,
}

/// Slurm writes UTC without a zone.
fn time(value: Option<&serde_json::Value>) -> Option<Timestamp> {
    let text = value?.as_str()?;
    text.parse().ok().or_else(|| Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok())
}

impl KafkaRecord {
    /// `None` for what is malformed, and for a submission or a start, of which the folder tells.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let fields: Fields = serde_json::from_slice(message).ok()?;
        let held = match (fields.event.as_deref(), &fields.state) {
            (Some("job queue" | "job start"), _) | (None, None) => return None,
            (Some("job hold"), _) => Some(true),
            (Some("job release"), _) => Some(false),
            _ => None,
        };
        let id = |id: Option<u32>| id.filter(|id| (1..NO_VAL).contains(id));
        let (array, leader) = (id(fields.array_job_id), id(fields.het_job_id));
        let task = array.and(fields.array_task_id).filter(|task| *task < NO_VAL);
        // Each component of a heterogeneous job has records, and the first speaks for all.
        let held = held.filter(|_| leader.is_none_or(|leader| leader == fields.jobid));
        let hold = held.and_then(|held| {
            let reason = fields.state_reason.filter(|reason| held && reason != "None");
            Some(HoldNews {
                held,
                reason: reason.map(|reason| reason.chars().take(REASON_CHARS).collect()),
                time: time(fields.time.as_ref())?,
                submitted: time(fields.submitted.as_ref())?,
                restarts: fields.restart_cnt?,
                cluster: fields.cluster,
                is_alone: task.is_some(),
            })
        });
        let job = array.or(leader).unwrap_or(fields.jobid);
        Some(Self { subject: SlurmId { job, index: task }, owner: fields.user_id, hold })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Constructed from the list of fields in Slurm's tests for 26.11; no controller wrote it.
    fn message(changes: Value) -> String {
        let mut record = json!({
            "event": "job hold", "@event_time": "2026-12-01T10:00:05", "@submit": "2026-12-01T10:00:00",
            "jobid": 7, "sluid": "s5K1KKYAYG5D00", "restart_cnt": 0, "username": "ada", "user_id": 1000,
            "groupname": "ada", "group_id": 1000, "partition": "main", "job_name": "job.sbatch",
            "state": "PENDING", "state_reason": "JobHeldAdmin", "priority": 0,
        });
        record.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        record.to_string()
    }

    fn constructed(changes: Value) -> Option<KafkaRecord> {
        KafkaRecord::parse(message(changes).as_bytes())
    }

    #[test]
    fn a_hold_has_its_time_and_reason() {
        let hold = constructed(json!({})).unwrap().hold.unwrap();
        assert_eq!((hold.held, hold.reason.as_deref()), (true, Some("JobHeldAdmin")));
        assert_eq!(hold.time.to_string(), "2026-12-01T10:00:05Z");
    }

    #[test]
    fn each_kind_of_record_finds_its_subject() {
        for (changes, expected) in [
            (json!({ "event": "job release" }), Some(((7, None), Some(false)))),
            (json!({ "event": "job finish" }), Some(((7, None), None))),
            (json!({ "event": "job of a later Slurm" }), Some(((7, None), None))),
            (json!({ "@event_time": "soon" }), Some(((7, None), None))),
            (json!({ "array_job_id": 5, "array_task_id": 0 }), Some(((5, Some(0)), Some(true)))),
            (json!({ "array_job_id": 5, "array_task_id": NO_VAL }), Some(((5, None), Some(true)))),
            (json!({ "het_job_id": 7, "het_job_offset": 0 }), Some(((7, None), Some(true)))),
            (json!({ "het_job_id": 6, "het_job_offset": 1 }), Some(((6, None), None))),
            (json!({ "event": null, "het_job_id": 0, "state": "FAILED" }), Some(((7, None), None))),
            (json!({ "event": null, "state": null }), None),
            (json!({ "event": "job queue" }), None),
            (json!({ "event": "job start" }), None),
            (json!({ "jobid": -1 }), None),
            (json!({ "user_id": null }), None),
        ] {
            let found = constructed(changes.clone());
            let found = found.map(|record| {
                ((record.subject.job, record.subject.index), record.hold.map(|hold| hold.held))
            });
            assert_eq!(found, expected, "{changes}");
        }
    }

    #[test]
    fn fuzz_the_messages() {
        let samples = [json!({ "array_job_id": 5, "array_task_id": 0 }), json!({ "event": null })];
        sendoff_testing::fuzz_bytes(&samples.map(message), 0, |bytes| {
            let reason = KafkaRecord::parse(bytes).and_then(|record| record.hold?.reason);
            assert!(reason.is_none_or(|reason| reason.chars().count() <= REASON_CHARS));
        });
    }
}
