//! Writing a new job and queueing it.

use std::{
    collections::{BTreeSet, HashSet},
    path::PathBuf,
    sync::Arc,
};

use jiff::Timestamp;
use sendoff_backend::{BackendKind, Launch, Settings, Variables};
use sendoff_store::{
    ErrorKind, Fingerprint, Folder, JobId, Result, err, error, files,
    job_dir::{self, FIRST_BATCH},
};

use super::fit;
use crate::{
    JobSpec, Request, Shape, StoredJob, Work, build,
    dependencies::{check_parents, named_jobs, parent_ids},
    environment, resume,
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
        let spec = JobSpec {
            backend,
            submitted_in: here.and_then(|here| here.into_os_string().into_string().ok()),
            options,
            program: build::program(folder)?,
            ..JobSpec::of_no_job()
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
    pub fn submit(mut self, work: Work, request: Request) -> Result<Arc<StoredJob>> {
        let (folder, when_full) = (self.folder.clone(), self.when_full);
        let id = match (&work, request.key.as_deref()) {
            // An agent died while it queued this upload.
            (Work::Uploaded(id, _), key) if folder.has_job(*id)? => {
                let holder = key.map_or(Ok(*id), |key| folder.claim_key(key, *id))?;
                return StoredJob::open_and_send(&folder, holder).map(Arc::new);
            }
            (Work::Uploaded(id, _), _) => *id,
            (_, Some(key)) if folder.keyed(key)?.is_some() => {
                let holder = StoredJob::keyed(&folder, key)?;
                return work.compare_with(&request, &holder.spec).map(|()| holder.into());
            }
            _ => folder.reserve()?,
        };
        let Request { key, cache, each_result, input, result, .. } = request.clone();
        self.spec = JobSpec { id, key, cache, each_result, input, result, ..self.spec };
        let publish = |(job, digest): (StoredJob, _)| {
            let holder = job.publish(when_full)?;
            holder.as_ref().inspect(|holder| holder.spec.warn_if_other_work(digest, job.spec.len));
            Ok(Arc::new(holder.unwrap_or(job)))
        };
        let created = self.write(work, &request).and_then(publish);
        match &created {
            Ok(job) if job.spec.id == id => job.track(),
            _ => _ = folder.remove(id),
        }
        created
    }

    /// Writes all of the job but its description, so that nobody can open it yet. It gives its digest too.
    fn write(mut self, work: Work, request: &Request) -> Result<(StoredJob, Fingerprint)> {
        let (dir, options) = (self.folder.job_dir(self.spec.id), &self.spec.options);
        check_parents(&self.folder, &self.spec, options)?;
        options.resume_from.map_or(Ok(()), |id| resume::check_source(&self.folder, id))?;
        let contents = work.write(&dir, self.folder.root(), options, request)?;
        // A captured handle is compared where it is, which may be in one input alone.
        let named_parents = Vec::from_iter(parent_ids(options).map(|(id, _)| id));
        self.run_after(&contents.captured)?;
        let options = &self.spec.options;
        fit::check(options, contents.shape, contents.len)?;
        let has_files = options.output.is_some() || options.error.is_some();
        let backend = self.spec.backend.backend(&self.folder);
        if has_files && options.open_mode.is_none() && backend.appends_to_output()? {
            self.spec.options.open_mode = Some("append".into());
        }
        self.spec.default_name =
            fit::default_name(self.spec.key.as_deref().or(self.spec.cache.as_deref()), &contents);
        self.spec.digest = request.key.as_ref().map(|_| contents.digest.to_string());
        self.spec.command = contents.command;
        build::snapshot(&self.folder, self.spec.backend)?;
        let (job, mut variables) = self.into_job(contents.shape, contents.len);
        if job.spec.options.snapshot.is_some() {
            variables.retain(|(name, _)| name != variables::SNAPSHOT);
            variables.push((variables::SNAPSHOT.into(), job.paths.frozen().into()));
        }
        environment::write(&dir.join(job_dir::environment_file(FIRST_BATCH)), &variables)?;
        job.check_growth()?;
        job.with_earlier_work(request, &named_parents).map(|job| (job, contents.digest))
    }

    /// Makes parents of the jobs whose handles the work holds, unless the options name them.
    fn run_after(&mut self, captured: &[JobId]) -> Result<()> {
        let named: HashSet<JobId> = parent_ids(&self.spec.options).map(|(id, _)| id).collect();
        let after = Vec::from_iter(captured.iter().copied().filter(|id| !named.contains(id)));
        if !after.is_empty() {
            let added = Settings { after: Some(after.clone()), ..Settings::default() };
            check_parents(&self.folder, &self.spec, &added)?;
            self.spec.options.after.get_or_insert_default().extend(after);
        }
        Ok(())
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

    /// Refuses now a `max_memory` or a `max_timeout` that the scheduler would refuse once it is reached.
    fn check_growth(&self) -> Result<()> {
        let options = &self.spec.options;
        if !options.may_grow() || self.spec.len == 0 {
            return Ok(());
        }
        let launch =
            Launch { settings: options.fully_grown(), ..self.launch(&*self.first_batch()?, 0..1)? };
        match self.backend.would_take(&launch) {
            Err(why) if why.kind() != ErrorKind::Unreachable => {
                Err(error::new(why.kind(), format!("with its max_memory and max_timeout, {why}")))
            }
            _ => Ok(()),
        }
    }

    /// This new job, with the saved states and the results that it takes from earlier ones.
    fn with_earlier_work(self, request: &Request, named_parents: &[JobId]) -> Result<Self> {
        let given = self.match_resume_source()?;
        if let Some(name) = &request.cache {
            let JobSpec { shape, each_result, result, options, .. } = &self.spec;
            // A command's relative paths and its input file are a part of what it is given.
            let places = shape.is_command().then_some((&options.cwd, &options.input));
            let kind = (shape, each_result.is_some(), result.codec, places);
            let identity =
                |id: &JobId| Ok(Self::open(&self.folder, *id)?.identity(id.index())?.to_string());
            let parents = named_parents.iter().map(identity).collect::<Result<BTreeSet<_>>>()?;
            let scope = Fingerprint::of(&(name, kind, parents))?.then(request.captures);
            let log = self.folder.cache_log(scope);
            return self.with_cache(name, &log, &given).inspect(Self::tell_of_uncached_parent);
        }
        let mut spec = JobSpec { resumes: self.write_resumed(&[&given])?, ..self.spec };
        spec.format = spec.format_needed();
        Ok(Self::new(&self.folder, spec))
    }

    /// Such a parent is a new job each time that a driver runs, and so are this job's items then.
    fn tell_of_uncached_parent(&self) {
        let mut parents =
            parent_ids(&self.spec.options).map(|(id, _)| id).chain(self.spec.each_result).take(8);
        let is_uncached = |id: &JobId| {
            Self::open(&self.folder, *id)
                .is_ok_and(|it| it.spec.cache.is_none() && it.spec.key.is_none())
        };
        if let Some(id) = self.spec.reuses.is_empty().then(|| parents.find(is_uncached)).flatten() {
            sendoff_store::info!(
                "job {id} has no cache; if it is submitted again, what needs it is computed again too"
            );
        }
    }

    /// Makes the job visible. Whoever finds it in a cache's log may do this too.
    pub(super) fn describe(&self) -> Result<()> {
        self.storage.create(&*self.first_batch()?, self.has_unfinished_inputs()?)?;
        self.ask_to_be_told()?;
        files::claim_json(&self.paths.description(), &self.spec)?;
        if self.spec.cache.is_some() { files::remove(&self.paths.draft()) } else { Ok(()) }
    }

    /// Makes the job visible and queues it, unless another has taken its key; then it gives that one.
    ///
    /// It fails only if the scheduler is not known to have accepted any of it. If the scheduler has
    /// without saying so, that job finds its folder gone and runs nothing.
    fn publish(&self, when_full: WhenFull) -> Result<Option<Self>> {
        let (batch, id) = (self.first_batch()?, self.spec.id);
        let _sending = self.begin_sending(&batch.name);
        self.describe()?;
        // Until now gc could not see that the job needs its snapshot and the jobs that it names.
        self.keep_from_gc(&self.spec.options)?;
        for named in named_jobs(&self.spec, &self.spec.options) {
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
            Ok(Sent::Done) => self.unblock_after_sending(),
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
