//! What a task tells its user while it runs: metrics, and warnings.

use std::{path::PathBuf, sync::Once};

use sendoff_job::value;
use sendoff_store::{
    Codec, Label, Metrics, PendingFile, Result, Sealed, bail, err,
    files::{self, READABLE},
    lock, metrics,
    notice::log,
};
use serde::Serialize;

use super::{
    Context, Place,
    metrics::{Kept, MetricsWriter},
};

impl Context {
    /// Appends a record of named numbers, which `Job::metrics` and `sendoff plot --metric` show.
    ///
    /// `record` is a struct, a map or a list of pairs, such as `[("step", 1.0), ("loss", 0.5)]`. Records are
    /// written in batches, and only rank 0's are kept. Those that follow the checkpoint which a later
    /// attempt resumes from are dropped, since it reports them again.
    ///
    /// # Errors
    ///
    /// If `record` holds anything but named numbers.
    pub fn report(&self, record: impl Serialize) -> Result<()> {
        let (label, mut bytes) = (Label::of::<Metrics>(Codec::MessagePack), Vec::new());
        label.encode(&record, &mut bytes)?;
        let cure = "give a struct, a map or pairs, as in [(\"loss\", 0.5)]";
        let record = metrics::from_value(&value::decode(&label, &bytes[..], &"the record")?);
        match record.ok_or_else(|| err!("a record of metrics has no names; {cure}"))? {
            (record, others) if others.is_empty() => self.add_metrics(&record),
            (_, others) => bail!("the metric {:?} is not a number; leave it out", others[0]),
        }
    }

    pub(crate) fn add_metrics(&self, record: &Metrics) -> Result<()> {
        static TOLD: Once = Once::new();
        if matches!(self.place, Place::Pool(_)) {
            TOLD.call_once(|| log("a pool keeps no metrics; use an executor's job for those"));
        } else if self.rank() == 0 && !record.is_empty() {
            if self.with_metrics(|writer| writer.push(record))? {
                self.warn("its metrics have reached 256 MiB, and later ones are left out; report less often");
            }
            self.shared.ticker();
        }
        Ok(())
    }

    pub(super) fn with_metrics<T>(
        &self,
        act: impl FnOnce(&mut MetricsWriter) -> Result<T>,
    ) -> Result<T> {
        let mut slot = lock(&self.shared.metrics);
        let writer = match slot.take() {
            Some(writer) => writer,
            None => {
                MetricsWriter::begin(self.unit().metrics(self.generation), self.earlier_metrics()?)?
            }
        };
        act(slot.insert(writer))
    }

    /// The file of metrics that the task's saved state belongs with, and how much of it still holds.
    fn earlier_metrics(&self) -> Result<Option<(PathBuf, Kept)>> {
        let sources = self.sources()?;
        if self.attempt == 1 && sources.is_empty() {
            return Ok(None);
        }
        if let Some((checkpoint, unit, generation)) = self.checkpoint_to_restore()? {
            let length = Sealed::label(&checkpoint)?.metrics_bytes.unwrap_or(0);
            return Ok(Some((unit.metrics(generation), Kept::Bytes(length))));
        }
        for (unit, generation) in [(self.unit(), self.generation)].into_iter().chain(sources) {
            if files::exists(&unit.metrics(generation))? {
                let otherwise_all = self.shared.setup.settings.is_resumable()
                    && (self.shared.job.spec.shape.is_command()
                        || files::children(&unit.work_dir(generation)).next().is_some());
                return Ok(Some((unit.metrics(generation), Kept::BeforeItsStep { otherwise_all })));
            }
        }
        Ok(None)
    }

    /// Tells of what went wrong without failing the task, in its log and in its status.
    pub(crate) fn warn(&self, message: &str) {
        self.write_warning(message);
        log(message);
    }

    pub(crate) fn write_warning(&self, message: &str) {
        let file = PendingFile::holding(&self.unit().warning(), READABLE, message.as_bytes());
        let _ = file.and_then(PendingFile::replace);
    }
}
