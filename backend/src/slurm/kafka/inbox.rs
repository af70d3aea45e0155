//! The records that have arrived from Kafka, kept by job.

use std::{
    collections::{HashMap, VecDeque},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    sync::{Mutex, OnceLock},
};

use sendoff_store::lock;

use super::record::KafkaRecord;
use crate::{
    HoldNews, Notifications, SchedulerId,
    slurm::{
        client,
        parse::{self, SlurmId},
    },
};

/// Past these counts, old records are forgotten. That is no worse than their being lost on the way.
const MAX_JOBS: usize = 100_000;
const MAX_HOLDS_EACH: usize = 256;

/// What has arrived for one job, array or element.
#[derive(Default)]
struct JobRecords {
    /// The number of its latest record.
    latest: u64,
    holds: VecDeque<HoldNews>,
}

#[derive(Default)]
struct Inbox {
    count: u64,
    by_job: HashMap<SlurmId, JobRecords>,
}

/// One user's recent records. A thread adds to them for as long as anyone holds them.
pub struct KafkaRecords {
    inbox: Mutex<Inbox>,
    is_healthy: AtomicBool,
    wake: fn(),
}

impl Notifications for KafkaRecords {
    fn is_healthy(&self) -> bool {
        self.is_healthy.load(SeqCst)
    }

    fn count(&self) -> u64 {
        lock(&self.inbox).count
    }

    fn news(&self, job: &SchedulerId, known: u64) -> Option<(u64, Vec<HoldNews>)> {
        let (id, inbox) = (SlurmId::parse(&job.id)?, lock(&self.inbox));
        let subjects = [Some(SlurmId { index: None, ..id }), id.index.and(Some(id))];
        let by_job = || subjects.iter().flatten().filter_map(|subject| inbox.by_job.get(subject));
        let latest =
            by_job().map(|records| records.latest).max().filter(|latest| *latest > known)?;
        let mut holds: Vec<_> =
            by_job().flat_map(|records| records.holds.iter().cloned()).collect();
        drop(inbox);
        // Clusters can share a topic, and each numbers its jobs from 1.
        let own = || job.cluster.as_deref().or_else(|| own_cluster());
        holds.retain(|hold| hold.cluster.is_none() || hold.cluster.as_deref() == own());
        Some((latest, holds))
    }
}

impl KafkaRecords {
    pub fn new(wake: fn()) -> Self {
        Self { inbox: Mutex::default(), is_healthy: false.into(), wake }
    }

    pub(super) fn deliver(&self, records: Vec<KafkaRecord>) {
        if records.is_empty() {
            return;
        }
        let Inbox { count, by_job } = &mut *lock(&self.inbox);
        for KafkaRecord { subject, hold, .. } in records {
            if by_job.len() >= MAX_JOBS {
                by_job.clear();
            }
            *count += 1;
            let records = by_job.entry(subject).or_default();
            records.latest = *count;
            records.holds.extend(hold);
            if records.holds.len() > MAX_HOLDS_EACH {
                records.holds.pop_front();
            }
        }
        (self.wake)();
    }

    pub fn set_healthy(&self, is_healthy: bool) {
        if self.is_healthy.swap(is_healthy, SeqCst) != is_healthy {
            (self.wake)();
        }
    }
}

/// The name of the cluster that this host belongs to. It is asked for once, so that a controller
/// that is down is not asked for every record.
fn own_cluster() -> Option<&'static str> {
    static NAME: OnceLock<Option<String>> = OnceLock::new();
    let ask = || {
        let config = client::scontrol(None, &["show", "config"], "name its cluster").ok()?;
        parse::config_value(&config, "ClusterName").map(str::to_owned)
    };
    NAME.get_or_init(ask).as_deref()
}
