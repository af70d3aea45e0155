//! The thread that reads from the brokers. The async runtime that rskafka needs lives and ends in it.
//!
//! It joins no consumer group and commits no offset, so it leaves nothing on the brokers.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock, Mutex, Weak},
    thread,
    time::{Duration, Instant},
};

use rskafka::{
    BackoffConfig,
    client::{
        ClientBuilder,
        partition::{OffsetAt, PartitionClient, UnknownTopicHandling},
    },
};
use sendoff_options::Settings;
use sendoff_store::lock;

use super::{inbox::KafkaRecords, record::KafkaRecord};

/// So many of each partition's past records are read, for what happened before anyone listened.
const REPLAYED: i64 = 2000;
const FETCH_BYTES: i32 = 4 << 20;
/// All partitions are read in about this time. A broker answers one request at a time.
const ROUND: Duration = Duration::from_millis(400);
/// A broker that takes longer than this is down.
const DEADLINE: Duration = Duration::from_secs(10);
/// A new connection finds the partitions that have been added.
const CONNECTION_LIFE: Duration = Duration::from_secs(600);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Where records come from, and whose are wanted.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Subscription {
    brokers: Vec<String>,
    topics: Vec<String>,
    owner: u32,
}

/// The records of `owner`'s jobs, if `settings` name any brokers. Equal subscriptions share a thread.
pub fn subscribe(settings: &Settings, owner: u32, wake: fn()) -> Option<Arc<KafkaRecords>> {
    type Open = HashMap<Subscription, Weak<KafkaRecords>>;
    static OPEN: LazyLock<Mutex<Open>> = LazyLock::new(Mutex::default);
    let brokers = settings.kafka_brokers.clone().filter(|brokers| !brokers.is_empty())?;
    let topics = settings.kafka_topics.clone().unwrap_or_default();
    let (subscription, mut open) = (Subscription { brokers, topics, owner }, lock(&OPEN));
    let known = open.entry(subscription.clone()).or_default();
    known.upgrade().or_else(|| {
        let records = Arc::new(KafkaRecords::new(wake));
        *known = Arc::downgrade(&records);
        start(subscription, known.clone());
        Some(records)
    })
}

fn start(subscription: Subscription, records: Weak<KafkaRecords>) {
    let consumer =
        Consumer { subscription, records, offsets: HashMap::new(), pause: Duration::ZERO };
    if let Err(why) = thread::Builder::new().name("sendoff-kafka".into()).spawn(|| consumer.run()) {
        sendoff_store::warn!("cannot listen to Kafka, and will poll instead: {why}");
    }
}

struct Consumer {
    subscription: Subscription,
    records: Weak<KafkaRecords>,
    /// The next to read, by topic and partition.
    offsets: HashMap<(String, i32), i64>,
    /// Between tries; zero unless the brokers are failing.
    pause: Duration,
}

/// However the thread ends, nobody goes on relying on it.
impl Drop for Consumer {
    fn drop(&mut self) {
        self.set_healthy(false);
    }
}

async fn in_time<T, E: ToString>(request: impl Future<Output = Result<T, E>>) -> Result<T, String> {
    let answer = tokio::time::timeout(DEADLINE, request).await;
    answer.map_err(|_| format!("no answer in {DEADLINE:?}"))?.map_err(|why| why.to_string())
}

impl Consumer {
    fn set_healthy(&self, is_healthy: bool) {
        self.records.upgrade().inspect(|records| records.set_healthy(is_healthy));
    }

    fn run(mut self) {
        while self.records.strong_count() > 0 {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let ended = runtime.map_err(|why| why.to_string()).and_then(|runtime| {
                let ended = runtime.block_on(self.listen());
                // Dropping it would wait for a lookup of a name that hangs.
                runtime.shutdown_background();
                ended
            });
            let Err(why) = ended else { continue };
            self.set_healthy(false);
            if self.pause.is_zero() {
                let brokers = self.subscription.brokers.join(",");
                sendoff_store::warn!("polling Slurm until Kafka at {brokers} can be read: {why}");
            }
            self.pause = (self.pause * 2).clamp(Duration::from_secs(1), LONGEST_PAUSE);
            thread::sleep(self.pause);
        }
    }

    async fn connect(&mut self) -> Result<Vec<PartitionClient>, String> {
        let backoff =
            BackoffConfig { deadline: Some(Duration::from_secs(1)), ..Default::default() };
        let builder = ClientBuilder::new(self.subscription.brokers.clone()).client_id("sendoff");
        let client = in_time(builder.backoff_config(backoff).build()).await?;
        let (topics, mut partitions) = (in_time(client.list_topics()).await?, Vec::new());
        for name in &self.subscription.topics {
            let topic =
                topics.iter().find(|topic| topic.name == *name && !topic.partitions.is_empty());
            for &number in &topic.ok_or_else(|| format!("it has no topic {name}"))?.partitions {
                let partition = client.partition_client(name, number, UnknownTopicHandling::Error);
                let partition = in_time(partition).await?;
                let first = in_time(partition.get_offset(OffsetAt::Earliest)).await?;
                let end = in_time(partition.get_offset(OffsetAt::Latest)).await?;
                let oldest = first.max(end.saturating_sub(REPLAYED));
                let offset = self.offsets.entry((name.clone(), number)).or_insert(oldest);
                if !(oldest..=end).contains(offset) {
                    *offset = oldest;
                }
                partitions.push(partition);
            }
        }
        Ok(partitions)
    }

    async fn listen(&mut self) -> Result<(), String> {
        let (connected, partitions) = (Instant::now(), self.connect().await?);
        let wait_ms = (ROUND.as_millis() as usize / partitions.len().max(1)) as i32;
        while connected.elapsed() < CONNECTION_LIFE && self.records.strong_count() > 0 {
            let (began, mut is_behind) = (Instant::now(), false);
            for partition in &partitions {
                let key = (partition.topic().to_owned(), partition.partition());
                let offset = self.offsets.entry(key).or_default();
                let fetch = partition.fetch_records(*offset, 1..FETCH_BYTES, wait_ms);
                let (messages, end) = in_time(fetch).await?;
                if let Some(last) = messages.last() {
                    *offset = last.offset.saturating_add(1);
                    is_behind |= *offset < end;
                }
                let values = messages.iter().filter_map(|message| message.record.value.as_deref());
                let is_wanted = |record: &KafkaRecord| record.owner == self.subscription.owner;
                let Some(records) = self.records.upgrade() else { return Ok(()) };
                records.deliver(values.filter_map(KafkaRecord::parse).filter(is_wanted).collect());
            }
            if !is_behind {
                if !std::mem::take(&mut self.pause).is_zero() {
                    let brokers = self.subscription.brokers.join(",");
                    sendoff_store::info!("Kafka at {brokers} can be read");
                }
                self.set_healthy(true);
                tokio::time::sleep(ROUND.saturating_sub(began.elapsed())).await;
            }
        }
        Ok(())
    }
}
