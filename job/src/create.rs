//! Writing a new job and queueing it, whole or not at all.

use std::{path::PathBuf, sync::Arc};

use jiff::Timestamp;
use sendoff_backend::{BackendKind, Launch, Settings};
use sendoff_store::{
    ErrorKind, Folder, JobId, Result, error, files,
    folder::DESCRIPTION,
    format, id,
    packed::{PackedRun, PackedRunDir},
    process::Process,
    sealed::Label,
};

use super::{
    Batch, JobSpec, Patience, Shape, StoredJob, Work, dispatch::too_many_jobs, environment,
};
use crate::{build, variables};

/// A job that is not yet in the folder.
pub struct NewJob {
    folder: Folder,
    spec: JobSpec,
    patience: Patience,
}

impl NewJob {
    /// Checks the settings. Nothing is written yet.
    pub fn new(folder: &Folder, backend: BackendKind, mut options: Settings) -> Result<Self> {
        options.validate()?;
        options.cwd.get_or_insert_with(|| PathBuf::from("."));
        environment::anchor_paths(&mut options)?;
        options.validate()?;
        backend.accept(folder, &options)?;
        if backend == BackendKind::Inline {
            (options.workers, options.slots, options.hold) = (None, None, None);
            options.max_jobs = Some(u64::MAX);
        }
        let nothing = Label::of::<()>(options.codec.unwrap_or_default());
        let spec = JobSpec {
            format: format::VERSION,
            id: id::generate(),
            key: None,
            backend,
            shape: Shape::Closure,
            len: 1,
            command: None,
            input: nothing.clone(),
            result: nothing,
            options,
            program: build::program(folder)?,
            submitted: Timestamp::now(),
            submitter: Process::current(),
            owner: nix::unistd::getuid().as_raw(),
        };
        Ok(Self { folder: folder.clone(), spec, patience: Patience::Wait })
    }

    /// Makes a full queue a refusal, and not something to wait out.
    pub fn impatient(self) -> Self {
        Self { patience: Patience::Refuse, ..self }
    }

    /// What a job of these settings would be submitted as; `items` for an array.
    pub fn launch(mut self, items: Option<u64>) -> Result<Launch> {
        if let Some(items) = items {
            (self.spec.shape, self.spec.len) = (Shape::Commands, items.max(1));
        } else {
            (self.spec.options.workers, self.spec.options.slots) = (None, None);
        }
        let env = environment::extract(environment::inherited(), &mut self.spec.options);
        let job = StoredJob::new(&self.folder, self.spec);
        let batch = job.first_batch()?;
        if batch.units.len() > batch.options.jobs_allowed() {
            return Err(too_many_jobs(batch.options.jobs_allowed()));
        }
        let count =
            if batch.is_array { batch.units.len().min(job.backend.max_slots()?.max(1)) } else { 1 };
        Ok(Launch { env, ..job.launch(&batch, 0, count)? })
    }

    /// Writes and queues the job, or finds the one that has its key.
    pub fn submit(
        mut self,
        work: Work,
        key: Option<String>,
        input: Label,
        result: Label,
    ) -> Result<Arc<StoredJob>> {
        let folder = self.folder.clone();
        if key.as_deref() == Some("") {
            return Err(error::invalid(
                "a key is empty; give the job a name of its own, or no key",
            ));
        }
        let id = match (&work, &key) {
            // An agent died while it queued this upload.
            (Work::Uploaded(id, _), key) if folder.has_job(*id)? => {
                let holder = key.as_ref().map_or(Ok(*id), |key| folder.claim_key(key, *id))?;
                return StoredJob::complete(&folder, holder).map(Arc::new);
            }
            (Work::Uploaded(id, _), _) => *id,
            (_, Some(key)) if folder.keyed(key)?.is_some() => {
                return StoredJob::keyed(&folder, key).map(Arc::new);
            }
            _ => folder.reserve()?,
        };
        (self.spec.key, self.spec.input, self.spec.result) = (key, input, result);
        self.spec.id = id;
        let patience = self.patience;
        let created = self.write(work).and_then(|job| job.publish(patience));
        let is_new = created.as_ref().is_ok_and(|job| job.spec.id == id);
        if !is_new {
            let _ = folder.remove(id);
        }
        let job = Arc::new(created?);
        if is_new {
            job.tend();
        }
        Ok(job)
    }

    fn write(self, work: Work) -> Result<StoredJob> {
        let mut job = StoredJob::new(&self.folder, self.spec);
        job.check_references(&job.spec.options)?;
        let contents =
            work.write(&job.dir, job.folder.root(), &job.spec.options, &job.spec.input)?;
        (job.spec.shape, job.spec.len, job.spec.command) =
            (contents.shape, contents.len, contents.command);
        if !job.spec.shape.is_array() {
            // One executor serves maps and single jobs alike.
            (job.spec.options.workers, job.spec.options.slots) = (None, None);
        }

        let mut variables = environment::extract(environment::inherited(), &mut job.spec.options);
        if job.spec.options.snapshot.is_some() {
            variables.retain(|(name, _)| name != variables::SNAPSHOT);
            variables.push((variables::SNAPSHOT.into(), environment::frozen_dir(&job.dir).into()));
        }
        environment::write(&job.dir.join(environment::FIRST_FILE), &variables)?;
        if job.spec.backend != BackendKind::Inline {
            build::snapshot(&job.folder)?;
        }
        job.spec.submitted = Timestamp::now();
        Ok(job)
    }
}

impl StoredJob {
    /// The job that has this key.
    pub fn keyed(folder: &Folder, key: &str) -> Result<Self> {
        let removed = || {
            error::new(
                ErrorKind::NotFound,
                format!("the job with the key {key:?} has just been removed; submit again"),
            )
        };
        let id = folder.keyed(key)?.ok_or_else(removed)?;
        sendoff_store::info!("the key {key:?} belongs to job {id}; attaching to it");
        Self::complete(folder, id)
    }

    /// Opens a job, and completes its submission if that was cut short.
    fn complete(folder: &Folder, id: JobId) -> Result<Self> {
        let job = Self::open(folder, id)?;
        let batch = job.first_batch()?;
        if !job.is_dispatched(&batch)? {
            job.adopt_with(&batch, Patience::Wait)?;
        }
        Ok(job)
    }

    /// Makes the job visible and queues it. An error means that none of it is queued.
    fn publish(self, patience: Patience) -> Result<Self> {
        let batch = self.first_batch()?;
        let _in_hand = self.take_in_hand(&batch.name);
        if self.is_packed() {
            let pass = new_pass(1, (0..self.spec.len).into(), &batch);
            PackedRunDir::of(&self.dir, 1).claim(&pass)?;
        }
        files::claim_json(&self.dir.join(DESCRIPTION), &self.spec)?;
        self.secure()?;
        if let Some(key) = &self.spec.key {
            let holder = self.folder.claim_key(key, self.spec.id)?;
            if holder != self.spec.id {
                return Self::keyed(&self.folder, key);
            }
        }
        if let Err(error) = self.dispatch(&batch, patience) {
            if !self.has_begun(&batch)? {
                return Err(error);
            }
            // The handle of what was accepted is worth more than the error.
            sendoff_store::warn!("job {}: only a part of it was queued: {error}", self.spec.id);
            self.fail_rest(&batch, &error)?;
        }
        Ok(self)
    }
}

pub(super) fn new_pass(number: u32, items: sendoff_store::Selection, batch: &Batch) -> PackedRun {
    let slots = batch.units.len().saturating_mul(batch.options.slots.unwrap_or(1).into());
    PackedRun {
        number,
        ends: PackedRun::cut(items.len(), slots),
        items,
        fresh: Default::default(),
        workers: batch.units.spans().next().unwrap_or_default(),
        batch: batch.name.clone(),
        time: Timestamp::now(),
    }
}
