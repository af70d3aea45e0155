//! Handing a batch to the scheduler, in as many parts as the site's limits call for.

use std::{
    fs,
    ops::Range,
    sync::Arc,
    thread::sleep,
    time::{Duration, Instant},
};

use sendoff_backend::{Launch, Receipt, SchedulerId, Submitted};
use sendoff_store::{
    Error, ErrorKind, Failure, PendingFile, Result, Selection, StopMarker, error,
    files::{self, READABLE},
    job_dir::FIRST_BATCH,
    lock, warn,
};

use crate::{Batch, Parents, StoredJob, batch::Part, stored::BatchSender};

/// How often a submission that got no answer is looked for and made again.
const TRIES: u32 = 3;

/// The pause before a full queue is tried again grows between these.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// What to do when the site's limit on queued jobs is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WhenFull {
    Wait,
    /// Leave the rest to be sent when the job is next reconciled.
    Leave,
    /// Fail with the scheduler's words.
    Refuse,
}

/// While this lives, the job's other threads leave a batch to the one that holds it.
pub(crate) struct Sending<'a>(pub(super) &'a StoredJob, pub(super) String);

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        lock(&self.0.senders).insert(self.1.clone(), BatchSender::Stopped);
    }
}

/// How far [`StoredJob::send`] got.
pub(crate) enum Sent {
    /// As much as `WhenFull` asked for.
    Done,
    /// The scheduler accepted a part, and its receipt could not be written. The part's script is
    /// still there, by which a takeover finds it in the queue.
    Unrecorded(Error),
}

impl StoredJob {
    /// Must be called before the folder shows a new batch, or the poller might send it too.
    pub(crate) fn begin_sending(&self, batch: &str) -> Sending<'_> {
        lock(&self.senders).insert(batch.to_owned(), BatchSender::Busy);
        Sending(self, batch.to_owned())
    }

    /// Queues what is left of the batch. After an error, earlier parts may be in the queue.
    pub(crate) fn send(&self, batch: &Batch, when_full: WhenFull) -> Result<Sent> {
        let most = self.most_slots(batch)?;
        let (mut size, mut pause, began, id) =
            (most, None::<Duration>, Instant::now(), self.spec.id);
        loop {
            let ((first, previous), len) = (self.accepted(batch)?, batch.units.len());
            if self.are_all_finished(batch, first..len)? {
                return Ok(Sent::Done);
            }
            let (part, settings) =
                self.next_part(batch, first..len.min(first.saturating_add(size)));
            let (count, mut launch) =
                (part.end - first, Launch { settings, ..self.launch(batch, part.clone())? });
            // A scheduler throttles one array at a time, so each part waits for the one before it.
            let waits_its_turn = first > 0 && !self.backend.throttles_whole_maps();
            let throttle = batch.options.max_running.filter(|_| waits_its_turn).map(u64::from);
            if throttle.is_some() {
                launch.after = previous;
            } else if let Parents::Unfinished(jobs) =
                self.read_parents(&batch.options, &|_, _| Ok(()))?
            {
                launch.after.extend(jobs);
            }
            if self.can_be_unblocked(batch, first) {
                launch.after.extend(self.jobs_of_own_parents(batch, part.clone())?);
            }
            let refusal = match self.submit_part(&launch)? {
                Submitted::QueueFull(refusal) => refusal,
                Submitted::Accepted(receipt) => {
                    if let Err(error) = self.write_receipt(batch, part.clone(), receipt) {
                        return Ok(Sent::Unrecorded(error));
                    }
                    if let Err(error) = self.send_missed_controls(batch, part, &launch.settings) {
                        warn!("job {id}: {error}");
                    }
                    size = most.min(size.max(count.saturating_mul(2)));
                    pause = pause.map(|pause| pause / 4);
                    continue;
                }
            };
            let _ = fs::remove_file(&launch.script);
            // A part smaller than the throttle would leave slots unused, unless it can start at once.
            let is_behind_others =
                |most: &u64| self.are_any_queued(batch, first.saturating_sub(*most)..first);
            size = count.div_ceil(2).max(throttle.filter(is_behind_others).unwrap_or(1)).min(most);
            match when_full {
                _ if size < count => continue,
                WhenFull::Leave => return Ok(Sent::Done),
                WhenFull::Refuse => return Err(error::new(ErrorKind::Refused, refusal)),
                WhenFull::Wait if pause.is_some() => {}
                WhenFull::Wait => {
                    warn!("job {id}: the queue is full, so submission waits: {refusal}")
                }
            }
            let doubled = pause.unwrap_or_default() * 2;
            sleep(*pause.insert(doubled.clamp(SHORTEST_PAUSE, LONGEST_PAUSE)));
            // A wait for room counts against `max_pending`.
            if batch.options.max_pending.is_some_and(|limit| began.elapsed() >= limit.0) {
                self.stop_units(batch.units_at(first..len), StopMarker::PendingTooLong)?;
            }
        }
    }

    /// Whether the part of a map over results that begins at `first` waits for nothing but parents.
    /// Any other starts without regard to its items' parents, and is queued again if one has not finished.
    pub(crate) fn can_be_unblocked(&self, batch: &Batch, first: u64) -> bool {
        let is_throttled =
            batch.options.max_running.is_some() && !self.backend.throttles_whole_maps();
        self.spec.each_result.is_some()
            && batch.behind.is_empty()
            && batch.options.by_name("dependency").is_none()
            && !(is_throttled && first > 0)
    }

    /// In a map over results, the scheduler jobs of the unfinished parents of what these units may run.
    fn jobs_of_own_parents(
        &self,
        batch: &Batch,
        positions: Range<u64>,
    ) -> Result<Vec<SchedulerId>> {
        let Some(array) = self.input_array()? else { return Ok(Vec::new()) };
        let is_blocked = |unit: &u64| {
            !self
                .read_unit(*unit)
                .is_ok_and(|view| view.listing.is_unblocked(view.submission_number))
        };
        let is_new = batch.name == FIRST_BATCH;
        let units = batch.units_at(positions).filter(|unit| is_new || is_blocked(unit));
        let items = units.map(|unit| self.storage.item_of(unit));
        let items = items.collect::<Option<Selection>>().unwrap_or_else(|| self.spec.own_items());
        let jobs = self.jobs_to_wait_for(array, &Vec::from_iter(items.spans()), &|_, _| Ok(()))?;
        Ok(jobs.into_iter().flatten().collect())
    }

    /// How many units one part may have.
    fn most_slots(&self, batch: &Batch) -> Result<u64> {
        let (len, is_from_a_job) = (batch.units.len(), self.enclosing_job().is_some());
        let has_fitted = |parts: Vec<Arc<Part>>| parts.iter().any(|part| part.count >= len);
        Ok(match batch.is_array {
            false => 1,
            // A job that is being killed has time for few calls, if the site limits their rate.
            true if is_from_a_job && self.first_parts().is_ok_and(has_fitted) => len,
            true => self.backend.max_slots()?,
        }
        .max(1))
    }

    /// True if these units have been cancelled, or their work done by other workers, in the meantime.
    pub(super) fn are_all_finished(&self, batch: &Batch, positions: Range<u64>) -> Result<bool> {
        self.storage.files().check_exists()?;
        let is_finished = |index| self.read_unit(index).is_ok_and(|view| view.is_finished());
        Ok(batch.units_at(positions).all(is_finished))
    }

    /// False if each of these units has finished, or its scheduler says that its job has ended.
    fn are_any_queued(&self, batch: &Batch, positions: Range<u64>) -> bool {
        let views = batch.units_at(positions).filter_map(|index| self.read_unit(index).ok());
        let unfinished = views.filter(|view| !view.is_finished());
        let jobs: Vec<_> = unfinished.filter_map(|view| self.queued(&view).ok()?).collect();
        let have_all_left = |reports: Vec<_>| reports.iter().all(crate::state::has_left_queue);
        !jobs.is_empty() && !self.backend.query(&jobs, false).is_ok_and(have_all_left)
    }

    fn submit_part(&self, launch: &Launch) -> Result<Submitted> {
        files::make_dir(&launch.log_dir)?;
        PendingFile::holding(&launch.script, READABLE, self.backend.render(launch)?.as_bytes())?
            .replace()?;
        let mut tries = 1;
        loop {
            let no_answer = match self.backend.submit(launch) {
                Err(error) if error.kind() == ErrorKind::Unreachable => error,
                answer => return answer,
            };
            // It may have been accepted all the same. A duplicate would be harmless, but wasteful.
            match self.backend.find(launch) {
                Ok(Some(receipt)) => return Ok(Submitted::Accepted(receipt)),
                Ok(None) if tries < TRIES => tries += 1,
                _ => return Err(no_answer),
            }
        }
    }

    pub(super) fn write_receipt(
        &self,
        batch: &Batch,
        positions: Range<u64>,
        receipt: Receipt,
    ) -> Result<()> {
        let (first, offered) = (positions.start, positions.end - positions.start);
        let count = match &receipt {
            Receipt::Jobs(ids) => offered.min(ids.len() as u64),
            Receipt::Array(_) | Receipt::Numbered(..) => offered,
        };
        let part = Part { first, count, script: self.script_file(batch, &positions), receipt };
        files::claim_json(&self.paths.receipt(&batch.name, first), &part).map(drop)
    }

    /// Sends the batch, and gives what the scheduler refuses an outcome, so that nobody waits for it.
    pub(crate) fn send_or_fail(&self, batch: &Batch, when_full: WhenFull) -> Result<()> {
        match self.send(batch, when_full) {
            Ok(Sent::Done) => Ok(()),
            Ok(Sent::Unrecorded(error)) => Err(error),
            Err(error) => self.fail_unsent(batch, &error).and(Err(error)),
        }
    }

    /// Fails the units that the scheduler has not accepted, unless trying again may help.
    pub(crate) fn fail_unsent(&self, batch: &Batch, error: &Error) -> Result<()> {
        if !matches!(error.kind(), ErrorKind::Refused | ErrorKind::Invalid | ErrorKind::Data) {
            return Ok(());
        }
        // A site may take from a login node what it refuses from a node of a job.
        if error.kind() == ErrorKind::Refused && self.enclosing_job().is_some() {
            return Ok(());
        }
        let fail = |index| {
            let view = self.read_unit(index)?;
            let is_ours = view.submission.batch == batch.name && !view.is_finished();
            if is_ours && view.attempt()?.is_none() {
                self.commit(&view, Some(Failure::Launch { message: error.to_string() }))?;
            }
            Ok(())
        };
        let unsent = batch.units_at(self.accepted(batch)?.0..batch.units.len());
        unsent.map(fail).fold(Ok(()), Result::and)
    }
}
