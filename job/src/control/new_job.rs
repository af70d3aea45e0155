//! Writing a new job and queueing it.

use std::{path::PathBuf, sync::Arc};

use jiff::Timestamp;
use sendoff_backend::{BackendKind, Launch, Settings, Variables};
use sendoff_store::{
    Folder, JobId, Label, Process, Result, bail, err, files, format, id,
    job_dir::{self, FIRST_BATCH},
};

use super::fit;
use crate::{
    JobSpec, Shape, StoredJob, Work, build,
    dependencies::{check_references, named_jobs},
    environment,
    submit::{Sent, WhenFull, check_job_count},
    variables,
};

/// A job that is not yet in the folder.
pub struct NewJob {
    folder: Folder,
    spec: JobSpec,
    when_full: WhenFull,
}

impl NewJob {
    /// Checks the settings. Nothing is written yet.
    pub fn new(folder: &Folder, backend: BackendKind, mut options: Settings) -> Result<Self> {
        sendoff_backend::validate(&options)?;
        let here = options.cwd.as_ref().and_then(|_| std::env::current_dir().ok());
        options.cwd.get_or_insert_with(|| PathBuf::from("."));
        environment::anchor_paths(&mut options)?;
        // A path may have become too long, or gained a character that no script can hold.
        sendoff_backend::validate(&options)?;
        backend.accept(folder, &options)?;
        if backend == BackendKind::Inline {
            (options.workers, options.slots, options.hold) = (None, None, None);
            (options.max_jobs, options.gpus_per_slot) = (Some(u64::MAX), None);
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
            default_name: None,
            submitted_in: here.and_then(|here| here.into_os_string().into_string().ok()),
            input: nothing.clone(),
            result: nothing,
            options,
            known_options: Some(Settings::NAMES.join(" ")),
            program: build::program(folder)?,
            submitted: Timestamp::now(),
            submitter: Process::current(),
            owner: nix::unistd::getuid().as_raw(),
        };
        Ok(Self { folder: folder.clone(), spec, when_full: WhenFull::Wait })
    }

    /// Makes a full queue a refusal, and not something to wait out.
    pub fn impatient(self) -> Self {
        Self { when_full: WhenFull::Refuse, ..self }
    }

    /// Fixes what the job is, and takes its environment out of its settings.
    fn into_job(mut self, shape: Shape, len: u64) -> (StoredJob, Variables) {
        (self.spec.shape, self.spec.len, self.spec.submitted) = (shape, len, Timestamp::now());
        fit::complete(&mut self.spec.options, shape);
        let variables = environment::extract(environment::inherited(), &mut self.spec.options);
        (StoredJob::new(&self.folder, self.spec), variables)
    }

    /// What a job of these settings would be submitted as; `items` for an array.
    pub fn launch(self, items: Option<u64>) -> Result<Launch> {
        let items = items.or(fit::numbers(&self.spec.options).map(|numbers| numbers.len as u64));
        let shape = if items.is_some() { Shape::Commands } else { Shape::Closure };
        let (job, env) = self.into_job(shape, items.unwrap_or(1).max(1));
        let batch = job.first_batch()?;
        check_job_count(batch.units.len(), &batch.options)?;
        let most = if batch.is_array { job.backend.max_slots()?.max(1) } else { 1 };
        Ok(Launch { env, ..job.launch(&batch, 0..batch.units.len().min(most))? })
    }

    /// Writes and queues the job, or finds the one that has its key.
    pub fn submit(
        mut self,
        work: Work,
        key: Option<String>,
        input: Label,
        result: Label,
    ) -> Result<Arc<StoredJob>> {
        let (folder, when_full) = (self.folder.clone(), self.when_full);
        let id = match (&work, key.as_deref()) {
            (_, Some("")) => bail!("a key is empty; give the job a name of its own, or no key"),
            // An agent died while it queued this upload.
            (Work::Uploaded(id, _), key) if folder.has_job(*id)? => {
                let holder = key.map_or(Ok(*id), |key| folder.claim_key(key, *id))?;
                return StoredJob::open_and_send(&folder, holder).map(Arc::new);
            }
            (Work::Uploaded(id, _), _) => *id,
            (_, Some(key)) if folder.keyed(key)?.is_some() => {
                return StoredJob::keyed(&folder, key).map(Arc::new);
            }
            _ => folder.reserve()?,
        };
        (self.spec.id, self.spec.key, self.spec.input, self.spec.result) = (id, key, input, result);
        let publish = |job: StoredJob| Ok(Arc::new(job.publish(when_full)?.unwrap_or(job)));
        let created = self.write(work).and_then(publish);
        match &created {
            Ok(job) if job.spec.id == id => job.track(),
            _ => _ = folder.remove(id),
        }
        created
    }

    /// Writes all of the job but its description, so that nobody can open it yet.
    fn write(mut self, work: Work) -> Result<StoredJob> {
        let (dir, JobSpec { options, input, .. }) = (self.folder.job_dir(self.spec.id), &self.spec);
        check_references(&self.folder, &self.spec, options)?;
        let contents = work.write(&dir, self.folder.root(), options, input)?;
        fit::check(options, contents.shape, contents.len)?;
        let has_files = options.output.is_some() || options.error.is_some();
        let backend = self.spec.backend.backend(&self.folder);
        if has_files && options.open_mode.is_none() && backend.appends_to_output()? {
            self.spec.options.open_mode = Some("append".into());
        }
        self.spec.default_name = fit::default_name(self.spec.key.as_deref(), &contents);
        self.spec.command = contents.command;
        build::snapshot(&self.folder, self.spec.backend)?;
        let (job, mut variables) = self.into_job(contents.shape, contents.len);
        if job.spec.options.snapshot.is_some() {
            variables.retain(|(name, _)| name != variables::SNAPSHOT);
            variables.push((variables::SNAPSHOT.into(), job.paths.frozen().into()));
        }
        environment::write(&dir.join(job_dir::environment_file(FIRST_BATCH)), &variables)?;
        Ok(job)
    }
}

impl StoredJob {
    /// The job that has this key.
    pub fn keyed(folder: &Folder, key: &str) -> Result<Self> {
        let removed =
            || err!(NotFound, "the job with the key {key:?} has just been removed; submit again");
        let id = folder.keyed(key)?.ok_or_else(removed)?;
        sendoff_store::info!("the key {key:?} belongs to job {id}; attaching to it");
        Self::open_and_send(folder, id)
    }

    /// Opens a job, and completes its submission if that was cut short.
    fn open_and_send(folder: &Folder, id: JobId) -> Result<Self> {
        let job = Self::open(folder, id)?;
        job.complete_submission().map(|()| job)
    }

    /// Makes the job visible and queues it, unless another has taken its key; then it gives that one.
    ///
    /// It fails only if the scheduler is not known to have accepted any of it. If the scheduler has
    /// without saying so, that job finds its folder gone and runs nothing.
    fn publish(&self, when_full: WhenFull) -> Result<Option<Self>> {
        let (batch, id) = (self.first_batch()?, self.spec.id);
        let _sending = self.begin_sending(&batch.name);
        self.storage.create(&batch)?;
        files::claim_json(&self.paths.description(), &self.spec)?;
        // Until now gc could not see that the job needs its snapshot and the jobs that it names.
        self.keep_from_gc(&self.spec.options)?;
        for named in named_jobs(&self.spec.options) {
            if !self.folder.has_job(named)? {
                return Err(self.folder.no_such_job(named));
            }
        }
        build::snapshot(&self.folder, self.spec.backend)?;
        if let Some(key) = &self.spec.key
            && self.folder.claim_key(key, id)? != id
        {
            return Self::keyed(&self.folder, key).map(Some);
        }
        // The handle of what was accepted is worth more than the error.
        match self.send(&batch, when_full) {
            Ok(Sent::Done) => {}
            Ok(Sent::Unrecorded(error)) => sendoff_store::warn!(
                "job {id} is queued, but its receipt is missing until it is next looked at: {error}"
            ),
            Err(error) if matches!(self.accepted(&batch), Ok((0, _))) => return Err(error),
            Err(error) => {
                sendoff_store::warn!("job {id}: only a part of it was queued: {error}");
                // If this fails too, the rest is sent again or failed when the job is next reconciled.
                let _ = self.fail_unsent(&batch, &error);
            }
        }
        Ok(None)
    }
}
