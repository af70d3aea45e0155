//! Slurm's job records, from a site's Kafka brokers. They say when to look, and never what is so.

#![cfg_attr(not(feature = "kafka"), allow(dead_code))]

#[cfg(feature = "kafka")]
mod consumer;
mod record;

use std::{
    collections::{HashMap, VecDeque},
    sync::{
        Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use record::{Record, Subject};
use sendoff_store::{Result, error};

use super::{client, parse::Id};
use crate::{HoldNews, Notifications, SchedulerId, Settings};

/// Past these, old records are forgotten, which is no worse than their being lost.
const MAX_SUBJECTS: usize = 100_000;
const MAX_HOLDS_EACH: usize = 256;

/// Refuses brokers in a build that cannot listen to them.
pub fn require(settings: &Settings) -> Result<()> {
    if Source::of(settings, 0).is_some() && !cfg!(feature = "kafka") {
        return Err(error::invalid(
            "the option kafka_brokers is set, and this program was built without sendoff's feature `kafka`; \
             build it with that feature, or set kafka_brokers to an empty list",
        ));
    }
    Ok(())
}

/// Refuses a broker or a topic that cannot be one.
pub(crate) fn validate_values(settings: &Settings) -> Result<()> {
    let is_plain = |text: &str, others: &str| {
        !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
    };
    let is_address = |broker: &&String| {
        let (host, port) = broker.rsplit_once(':').unwrap_or_default();
        is_plain(host, "._-[]:") && port.parse::<u16>().is_ok_and(|port| port > 0)
    };
    if let Some(broker) = settings.kafka_brokers.iter().flatten().find(|one| !is_address(one)) {
        return Err(error::invalid(format!(
            "the option kafka_brokers holds {broker:?}; give each broker as HOST:PORT, such as kafka1:9092"
        )));
    }
    match settings.kafka_topics.iter().flatten().find(|topic| !is_plain(topic, "._-")) {
        Some(topic) => Err(error::invalid(format!(
            "the option kafka_topics holds {topic:?}; give each topic by itself, in letters, digits and ._-"
        ))),
        None => Ok(()),
    }
}

pub(crate) fn validate(settings: &Settings) -> Result<()> {
    match Source::of(settings, 0) {
        Some(source) if source.topics.is_empty() => Err(error::invalid(
            "the option kafka_brokers needs kafka_topics; `scontrol show config` has them in JobCompParams",
        )),
        _ => Ok(()),
    }
}

/// Where records come from, and whose are wanted.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Source {
    brokers: Vec<String>,
    topics: Vec<String>,
    owner: u32,
}

impl Source {
    fn of(settings: &Settings, owner: u32) -> Option<Self> {
        let brokers = settings.kafka_brokers.clone().filter(|brokers| !brokers.is_empty())?;
        Some(Self { brokers, topics: settings.kafka_topics.clone().unwrap_or_default(), owner })
    }
}

/// What has come for one subject.
#[derive(Default)]
struct Tray {
    /// The number of its latest record.
    latest: u64,
    holds: VecDeque<HoldNews>,
}

#[derive(Default)]
struct Inbox {
    count: u64,
    trays: HashMap<Subject, Tray>,
}

/// One user's recent records. A thread fills it for as long as anyone holds it.
pub struct Feed {
    inbox: Mutex<Inbox>,
    is_healthy: AtomicBool,
    wake: fn(),
}

impl Notifications for Feed {
    fn is_healthy(&self) -> bool {
        self.is_healthy.load(SeqCst)
    }

    fn count(&self) -> u64 {
        self.inbox().count
    }

    fn news(&self, job: &SchedulerId, known: u64) -> Option<(u64, Vec<HoldNews>)> {
        let (id, inbox) = (Id::parse(&job.id)?, self.inbox());
        let subjects = [Some((id.job, None)), id.index.map(|index| (id.job, Some(index)))];
        let trays = || subjects.iter().flatten().filter_map(|subject| inbox.trays.get(subject));
        let latest = trays().map(|tray| tray.latest).max().filter(|latest| *latest > known)?;
        let mut holds: Vec<_> = trays().flat_map(|tray| tray.holds.iter().cloned()).collect();
        drop(inbox);
        // Clusters can share a topic, and each numbers its jobs from 1.
        let own = || job.cluster.as_deref().or_else(|| own_cluster());
        holds.retain(|hold| hold.cluster.is_none() || hold.cluster.as_deref() == own());
        Some((latest, holds))
    }
}

impl Feed {
    /// The feed that `settings` name, if they name one and this build can listen.
    ///
    /// `wake` is called when records have come, and when the brokers fail or recover.
    pub fn of(settings: &Settings, owner: u32, wake: fn()) -> Option<Arc<Self>> {
        static FEEDS: LazyLock<Mutex<HashMap<Source, Weak<Feed>>>> = LazyLock::new(Mutex::default);
        let source = Source::of(settings, owner).filter(|_| cfg!(feature = "kafka"))?;
        let mut feeds = FEEDS.lock().unwrap_or_else(PoisonError::into_inner);
        let known = feeds.entry(source.clone()).or_default();
        known.upgrade().or_else(|| {
            let feed = Arc::new(Self { inbox: Mutex::default(), is_healthy: false.into(), wake });
            *known = Arc::downgrade(&feed);
            #[cfg(feature = "kafka")]
            consumer::start(source, known.clone());
            Some(feed)
        })
    }

    fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn deliver(&self, records: Vec<Record>) {
        if records.is_empty() {
            return;
        }
        let Inbox { count, trays } = &mut *self.inbox();
        for Record { subject, hold, .. } in records {
            if trays.len() >= MAX_SUBJECTS {
                trays.clear();
            }
            *count += 1;
            let tray = trays.entry(subject).or_default();
            tray.latest = *count;
            tray.holds.extend(hold);
            if tray.holds.len() > MAX_HOLDS_EACH {
                tray.holds.pop_front();
            }
        }
        (self.wake)();
    }

    fn set_healthy(&self, is_healthy: bool) {
        if self.is_healthy.swap(is_healthy, SeqCst) != is_healthy {
            (self.wake)();
        }
    }
}

/// It is asked for once, so that a controller that is down is not asked for every record.
fn own_cluster() -> Option<&'static str> {
    static NAME: OnceLock<Option<String>> = OnceLock::new();
    let ask = || {
        let mut scontrol = client::tool("scontrol", None).ok()?;
        let config = client::call(scontrol.args(["show", "config"]), "name its cluster").ok()?;
        let mut settings = config.stdout.lines().filter_map(|line| line.split_once('='));
        Some(settings.find(|(name, _)| name.trim() == "ClusterName")?.1.trim().to_owned())
    };
    NAME.get_or_init(ask).as_deref()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Options;

    #[test]
    fn wrong_settings_are_refused_by_name() {
        let settings = |brokers: &[&str], topics: &[&str]| -> Settings {
            let (brokers, topics) = (brokers.iter().copied(), topics.iter().copied());
            Options::new().kafka_brokers(brokers).kafka_topics(topics).into()
        };
        for (brokers, topics, said) in [
            (&["kafka1"][..], &["jobs"][..], "HOST:PORT"),
            (&["a:1,b:2"], &["jobs"], "HOST:PORT"),
            (&["ssl://a:1"], &["jobs"], "HOST:PORT"),
            (&["a:1"], &["jobs,starts"], "each topic by itself"),
            (&["a:1"], &[], "needs kafka_topics"),
        ] {
            let refusal = settings(brokers, topics).validate().unwrap_err().to_string();
            assert!(refusal.contains(said), "{refusal}");
        }
        let sound = settings(&["kafka-1.site:9092", "[::1]:9092"], &["slurm.jobs"]);
        sound.validate().unwrap();
        assert_eq!(require(&sound).is_ok(), cfg!(feature = "kafka"));
        require(&settings(&[], &["jobs"])).unwrap();
    }
}
