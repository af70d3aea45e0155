//! Handing a batch to the scheduler, whoever began that and however far they got.

use std::{
    collections::HashMap,
    fs,
    path::PathBuf,
    sync::{LazyLock, Mutex},
    thread::sleep,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use sendoff_backend::{BackendKind, Control, Launch, Receipt, SchedulerId, Submitted};
use sendoff_store::{
    Error, ErrorKind, Failure, Result, error,
    files::{self, PendingFile, READABLE},
    lock,
    process::Process,
    unit::Submission,
};

use super::{
    Batch, SHARD, StoredJob, UnitView,
    batch::{FIRST_BATCH, Part},
    environment,
};

/// How often a submission that got no answer is looked for and made again.
const TRIES: u32 = 3;
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How long a submitter that is not known to be dead may stand still before another helps out.
const STALL: Duration = Duration::from_secs(300);

/// What to do when the site's limit on queued jobs is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    Wait,
    /// Leave the rest to a later call.
    Leave,
    /// Fail with the scheduler's words.
    Refuse,
}

enum Activity {
    Dispatching,
    /// Another process has been at this position since then.
    SeenAt(u64, Instant),
}

static ACTIVITIES: LazyLock<Mutex<HashMap<PathBuf, Activity>>> = LazyLock::new(Default::default);

/// Tells this process's watcher that a batch is in hand.
pub(super) struct InHand(PathBuf);

impl Drop for InHand {
    fn drop(&mut self) {
        lock(&ACTIVITIES).remove(&self.0);
    }
}

impl StoredJob {
    pub(super) fn take_in_hand(&self, batch: &str) -> InHand {
        let key = self.dir.join(batch);
        lock(&ACTIVITIES).insert(key.clone(), Activity::Dispatching);
        InHand(key)
    }

    /// The first position that the scheduler does not have, and the part before it.
    pub(super) fn frontier(&self, batch: &Batch) -> Result<(u64, Vec<SchedulerId>)> {
        let last = self.part_near(&batch.name, batch.units.len().saturating_sub(1))?;
        Ok(last
            .map_or((0, Vec::new()), |part| (part.first + part.count, part.receipt.all().to_vec())))
    }

    pub(super) fn launch(&self, batch: &Batch, first: u64, count: u64) -> Result<Launch> {
        if self.spec.shape.is_array() && batch.options.is_heterogeneous() {
            return Err(error::invalid(
                "an array cannot have components; submit each heterogeneous job by itself",
            ));
        }
        let extension = self.backend.script_extension();
        let name = match batch.is_array {
            true => format!("job.{first}-{}.{extension}", first + count - 1),
            false => format!("job.{extension}"),
        };
        let script = Self::batch_file(&batch.name, &name);
        let (folder, id) = (self.folder.root().to_string_lossy(), self.spec.id.to_string());
        let role = [crate::SUPERVISOR_ROLE, &folder, &id, &batch.name, &first.to_string(), &script]
            .map(String::from)
            .into();
        let env_file = self.dir.join(&batch.environment);
        Ok(Launch {
            settings: batch.options.clone(),
            script: self.dir.join(&script),
            log_dir: self.log_dir(),
            slots: batch.is_array.then_some(count),
            first_unit: self.item_id(batch.units.get(first).unwrap_or(0)),
            program: self.spec.program.clone(),
            role,
            locate: self.locate(batch, first, count),
            env: environment::read(&env_file)?,
            env_file,
            cwd: batch.options.cwd.clone().unwrap_or_else(|| self.dir.clone()),
            after: batch.behind.clone(),
            follows: batch.follows.clone(),
        })
    }

    /// The shell's way from a slot to its unit's folder.
    fn locate(&self, batch: &Batch, first: u64, count: u64) -> String {
        let quote = |path: &std::path::Path| {
            shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned()
        };
        let units: Vec<u64> =
            (first..first + count).filter_map(|position| batch.units.get(position)).collect();
        let (lowest, dir) = (units.first().copied().unwrap_or(0), quote(&self.dir));
        if !batch.is_array {
            return format!("sendoff_dir={}", quote(self.unit(lowest).dir()));
        }
        let unit = match units.last() == Some(&(lowest + count - 1)) {
            true => format!("sendoff_unit=$(({lowest} + sendoff_slot))"),
            false => {
                let list = units.iter().map(u64::to_string).collect::<Vec<_>>().join(" ");
                format!("sendoff_units=({list}); sendoff_unit=${{sendoff_units[sendoff_slot]}}")
            }
        };
        match self.is_packed() {
            true => format!("{unit}; sendoff_dir={dir}/workers/$sendoff_unit"),
            false => {
                format!("{unit}; sendoff_dir={dir}/items/$((sendoff_unit / {SHARD}))/$sendoff_unit")
            }
        }
    }

    /// Queues all of the batch that is not queued. The caller has it in hand.
    ///
    /// After an error, [`has_begun`](Self::has_begun) tells whether some of it is queued.
    pub(super) fn dispatch(&self, batch: &Batch, patience: Patience) -> Result<()> {
        let most = if batch.is_array { self.backend.max_slots()?.max(1) } else { 1 };
        let (mut size, mut pause, began) = (most, None::<Duration>, Instant::now());
        loop {
            let (first, previous) = self.frontier(batch)?;
            let count = size.min(batch.units.len().saturating_sub(first));
            if count == 0 || self.are_all_finished(batch, first)? {
                return Ok(());
            }
            let (count, settings) = self.alike(batch, first..first + count)?;
            let mut launch = Launch { settings, ..self.launch(batch, first, count)? };
            // A scheduler throttles one array at a time, so the parts take turns.
            let takes_turns = first > 0 && !self.backend.throttles_whole_maps();
            let turn = batch.options.max_running.filter(|_| takes_turns).map(u64::from);
            match turn {
                Some(_) => launch.after = previous,
                None => launch.after.extend(self.parents(&batch.options, false)?.behind()),
            }
            let words = match self.submit(&launch)? {
                Submitted::QueueFull(words) => words,
                Submitted::Accepted(receipt) => {
                    self.keep_receipt(batch, first, count, &launch, receipt)?;
                    if let Err(error) = self.catch_up(batch, first..first + count, &launch.settings)
                    {
                        sendoff_store::warn!("job {}: {error}", self.spec.id);
                    }
                    size = most.min(size.max(count.saturating_mul(2)));
                    pause = pause.map(|pause| pause / 4);
                    continue;
                }
            };
            let _ = fs::remove_file(&launch.script);
            // A part smaller than `max_running` would waste its turn, unless that turn has come.
            let smallest = match turn {
                Some(turn)
                    if self.are_any_unfinished(batch, first.saturating_sub(turn)..first)? =>
                {
                    turn
                }
                _ => 1,
            };
            size = count.div_ceil(2).max(smallest).min(most);
            if size < count {
                continue;
            }
            match patience {
                Patience::Leave => return Ok(()),
                Patience::Refuse => return Err(error::new(ErrorKind::Refused, words)),
                Patience::Wait => {}
            }
            if pause.is_none() {
                sendoff_store::warn!(
                    "job {}: the queue is full, so submission waits: {words}",
                    self.spec.id
                );
            }
            let longer = pause.unwrap_or_default() * 2;
            sleep(*pause.insert(longer.clamp(Duration::from_secs(1), LONGEST_PAUSE)));
            self.expire_backlog(batch, first, began.elapsed())?;
        }
    }

    pub(super) fn has_begun(&self, batch: &Batch) -> Result<bool> {
        Ok(self.frontier(batch)?.0 > 0)
    }

    pub(super) fn is_dispatched(&self, batch: &Batch) -> Result<bool> {
        Ok(self.frontier(batch)?.0 >= batch.units.len())
    }

    /// Whether what is left has been cancelled, or done by other workers, in the meantime.
    fn are_all_finished(&self, batch: &Batch, first: u64) -> Result<bool> {
        for index in batch.units.iter().skip(first as usize) {
            if !self.read_unit(index)?.is_finished() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn submit(&self, launch: &Launch) -> Result<Submitted> {
        files::make_dir(&launch.log_dir)?;
        PendingFile::holding(&launch.script, READABLE, self.backend.render(launch)?.as_bytes())?
            .replace()?;
        let mut tries = 1;
        loop {
            let silence = match self.backend.submit(launch) {
                Err(error) if error.kind() == ErrorKind::Unreachable => error,
                answer => return answer,
            };
            // It may have been accepted all the same. A duplicate would be harmless, but wasteful.
            match self.backend.find(launch) {
                Ok(Some(receipt)) => return Ok(Submitted::Accepted(receipt)),
                Ok(None) if tries < TRIES => tries += 1,
                _ => return Err(silence),
            }
        }
    }

    fn keep_receipt(
        &self,
        batch: &Batch,
        first: u64,
        count: u64,
        launch: &Launch,
        receipt: Receipt,
    ) -> Result<()> {
        let script = launch
            .script
            .strip_prefix(&self.dir)
            .unwrap_or(&launch.script)
            .to_string_lossy()
            .into_owned();
        let count = match &receipt {
            Receipt::Jobs(ids) => count.min(ids.len() as u64),
            Receipt::Array(_) => count,
        };
        files::claim_json(
            &self.receipt_path(&batch.name, first),
            &Part { first, count, script, receipt },
        )
        .map(drop)
    }

    /// Dispatches, and gives what the scheduler refuses an outcome, so that nobody waits for it.
    pub(super) fn dispatch_or_fail(&self, batch: &Batch, patience: Patience) -> Result<()> {
        self.dispatch(batch, patience)
            .or_else(|error| self.fail_rest(batch, &error).and(Err(error)))
    }

    pub(super) fn fail_rest(&self, batch: &Batch, error: &Error) -> Result<()> {
        if !matches!(error.kind(), ErrorKind::Refused | ErrorKind::Invalid | ErrorKind::Data) {
            return Ok(());
        }
        for index in batch.units.iter().skip(self.frontier(batch)?.0 as usize) {
            let view = self.read_unit(index)?;
            if view.submission.batch == batch.name
                && !view.is_finished()
                && view.attempt()?.is_none()
            {
                self.commit(&view, Some(Failure::Launch { message: error.to_string() }))?;
            }
        }
        Ok(())
    }

    /// Completes a submission that was cut short, unless its submitter is still at it.
    pub(super) fn adopt(&self, batch: &Batch) -> Result<()> {
        self.adopt_with(batch, Patience::Leave)
    }

    pub(super) fn adopt_with(&self, batch: &Batch, patience: Patience) -> Result<()> {
        let (first, _) = self.frontier(batch)?;
        let is_abandoned =
            batch.submitter == Process::current() || batch.submitter.is_alive() == Some(false);
        let key = self.dir.join(&batch.name);
        let mut activities = lock(&ACTIVITIES);
        match activities.get(&key) {
            Some(Activity::Dispatching) => return Ok(()),
            _ if is_abandoned => {}
            Some(Activity::SeenAt(at, since)) if *at == first && since.elapsed() >= STALL => {}
            Some(Activity::SeenAt(at, _)) if *at == first => return Ok(()),
            _ => {
                activities.insert(key, Activity::SeenAt(first, Instant::now()));
                return Ok(());
            }
        }
        activities.insert(key.clone(), Activity::Dispatching);
        drop(activities);
        let _in_hand = InHand(key);
        if first >= batch.units.len() {
            return Ok(());
        }
        // Its submitter may have died before it took the key, which another job has by now.
        if let Some(key) = self.spec.key.as_ref().filter(|_| batch.name == FIRST_BATCH)
            && let holder = self.folder.claim_key(key, self.spec.id)?
            && holder != self.spec.id
        {
            let message = format!("its submission was cut short, and job {holder} has its key");
            return self.fail_rest(batch, &error::invalid(message));
        }
        if self.spec.backend == BackendKind::Inline {
            return self.fail_rest(
                batch,
                &error::invalid("the process that was to run it inline has ended"),
            );
        }

        // A script without a receipt may have been accepted just before its submitter died.
        let count_of = |name: &String| match (
            batch.is_array,
            name.split('.').collect::<Vec<_>>().as_slice(),
        ) {
            (true, ["job", span, _]) => {
                span.strip_prefix(&format!("{first}-"))?.parse::<u64>().ok()?.checked_sub(first)
            }
            (false, ["job", extension]) => {
                (*extension == self.backend.script_extension()).then_some(0)
            }
            _ => None,
        };
        let names = files::list(&self.batch_path(&batch.name, ""))?;
        for count in names
            .iter()
            .filter_map(count_of)
            .filter(|last| *last < batch.units.len())
            .map(|last| last + 1)
        {
            let launch = self.launch(batch, first, count)?;
            if let Some(receipt) = self.backend.find(&launch)? {
                self.keep_receipt(batch, first, count, &launch, receipt)?;
                self.catch_up(batch, first..first + count, &launch.settings)?;
            }
        }
        match self.dispatch_or_fail(batch, patience) {
            Err(error) if matches!(error.kind(), ErrorKind::Refused | ErrorKind::Invalid) => Ok(()),
            other => other,
        }
    }

    /// Queues the unit as a new scheduler job in the same run, unless someone else just has.
    pub fn resubmit(&self, view: &UnitView, behind: Vec<SchedulerId>, hold: bool) -> Result<()> {
        let mut options = self.settings(view)?;
        (options.hold, options.begin) = (hold.then_some(true), None);
        let batch =
            self.batch(&view.submission.batch)?.again([view.index].into_iter().collect(), options);
        let follows = self.scheduler_job(view)?.map(|place| place.queued.id);
        let batch = Batch { behind, follows, ..batch };
        let _in_hand = self.take_in_hand(&batch.name);
        self.write_batch(&batch)?;
        let (name, time) = (batch.name.clone(), Timestamp::now());
        let submission = Submission {
            batch: name,
            position: 0,
            time,
            after_attempt: view.attempts(),
            ..view.submission
        };
        if !view.unit.claim(view.submission_number + 1, &submission)? {
            return Ok(());
        }
        self.dispatch_or_fail(&batch, Patience::Leave)?;
        self.cancel_if_unwanted(view.index)
    }

    /// A cancel that raced with a submission has missed the new scheduler job.
    pub fn cancel_if_unwanted(&self, index: u64) -> Result<()> {
        let view = self.read_unit(index)?;
        match self.scheduler_job(&view)? {
            Some(place)
                if (view.stop_marker().is_some() || view.is_finished())
                    && view.attempt()?.is_none() =>
            {
                self.backend.control(&[place.queued], &Control::Cancel)
            }
            _ => Ok(()),
        }
    }
}

/// The refusal of a map that would flood the scheduler.
pub(super) fn too_many_jobs(allowed: u64) -> Error {
    error::invalid(format!(
        "this would queue more than {allowed} scheduler jobs; pack the items into fewer `workers`, \
         or raise `max_jobs`"
    ))
}
