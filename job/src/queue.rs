//! Which scheduler job each unit has, and passing controls on to those jobs.

use std::sync::Arc;

use sendoff_backend::{Control, Queued, Receipt, SchedulerId};
use sendoff_store::{ErrorKind, Result, error, files, job_dir::FIRST_BATCH, lock};

use crate::{Batch, StoredJob, UnitView, batch::Part};

/// Tells a supervisor to look at the folder. A process that does not expect it ignores it.
pub const WAKE_SIGNAL: i32 = nix::libc::SIGURG;

/// Where a unit is in its scheduler.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SchedulerJob {
    pub queued: Queued,
    /// The scheduler's array that it is an element of, if it is one.
    pub(crate) array: Option<SchedulerId>,
}

impl StoredJob {
    /// The part of a batch that holds `position`, or else the last one before it.
    pub(crate) fn part_near(&self, batch: &str, position: u64) -> Result<Option<Arc<Part>>> {
        let mut known = lock(&self.parts);
        let parts = known.entry(batch.to_owned()).or_default();
        loop {
            let next = parts.last().map_or(0, |part| part.first.saturating_add(part.count));
            if next > position {
                return Ok(parts.iter().rev().find(|part| part.first <= position).cloned());
            }
            let path = self.paths.receipt(batch, next);
            match files::read_json::<Part>(&path)? {
                Some(part) if part.first == next && part.count > 0 => parts.push(Arc::new(part)),
                Some(_) => return Err(error::damaged(&path, "its numbers do not fit")),
                None => return Ok(parts.last().cloned()),
            }
        }
    }

    /// How many of a batch's units the scheduler has accepted, and its ids for the last part of those.
    pub(crate) fn accepted(&self, batch: &Batch) -> Result<(u64, Vec<SchedulerId>)> {
        let last = self.part_near(&batch.name, batch.units.len().saturating_sub(1))?;
        Ok(last
            .map_or((0, Vec::new()), |part| (part.first + part.count, part.receipt.all().to_vec())))
    }

    /// The parts that the job was first submitted in.
    pub(crate) fn first_parts(&self) -> Result<Vec<Arc<Part>>> {
        self.part_near(FIRST_BATCH, u64::MAX - 1)?;
        Ok(lock(&self.parts).get(FIRST_BATCH).cloned().unwrap_or_default())
    }

    /// The ids that the scheduler gave for those parts.
    pub(crate) fn first_scheduler_ids(&self) -> Result<Vec<String>> {
        let parts = self.first_parts()?;
        Ok(parts.iter().flat_map(|part| part.receipt.all()).map(|id| id.id.clone()).collect())
    }

    /// The scheduler's id for the unit that is `slot` places into a part.
    pub(crate) fn id_in_part(&self, part: &Part, slot: u64) -> Option<SchedulerId> {
        match &part.receipt {
            Receipt::Jobs(ids) => ids.get(slot as usize).cloned(),
            Receipt::Array(array) => self.backend.element_id(array, slot),
            Receipt::Numbered(array, numbers) => {
                self.backend.element_id(array, *numbers.get(slot as usize)?)
            }
        }
        .filter(|_| slot < part.count)
    }

    pub(crate) fn queued_as(&self, id: SchedulerId, script: &str) -> Queued {
        Queued { id, script: self.submitted_dir().join(script).into(), owner: self.spec.owner }
    }

    /// The scheduler job that the receipt of the unit's latest submission names.
    pub(crate) fn job_on_receipt(&self, view: &UnitView) -> Result<Option<SchedulerJob>> {
        let position = view.submission.position;
        let Some(part) = self.part_near(&view.submission.batch, position)? else { return Ok(None) };
        let array =
            (!matches!(part.receipt, Receipt::Jobs(_))).then(|| part.receipt.all()[0].clone());
        let id = self.id_in_part(&part, position - part.first);
        Ok(id.map(|id| SchedulerJob { queued: self.queued_as(id, &part.script), array }))
    }

    /// The scheduler job of the unit's latest submission; `None` until the scheduler has accepted it.
    pub fn scheduler_job(&self, view: &UnitView) -> Result<Option<SchedulerJob>> {
        let on_receipt = self.job_on_receipt(view)?;
        let Some(attempt) = view.attempt()? else { return Ok(on_receipt) };
        // If a submission was made twice, the one that started is the one that counts.
        let id = SchedulerId { id: attempt.scheduler_id, cluster: attempt.cluster };
        let queued = self.queued_as(id, &attempt.script);
        let array = on_receipt.filter(|job| job.queued == queued).and_then(|job| job.array);
        Ok(Some(SchedulerJob { queued, array }))
    }

    pub(crate) fn queued(&self, view: &UnitView) -> Result<Option<Queued>> {
        Ok(self.scheduler_job(view)?.map(|job| job.queued))
    }

    /// The scheduler job that runs an item now.
    pub(crate) fn queued_for(&self, item: u64) -> Result<Option<Queued>> {
        self.storage.unit_of(item)?.map_or(Ok(None), |unit| self.queued(&self.read_unit(unit)?))
    }

    pub fn scheduler_id(&self, item: u64) -> Result<Option<String>> {
        Ok(self.queued_for(item)?.map(|queued| queued.id.id))
    }

    /// Passes a control on to the scheduler, for those of these units that it has accepted.
    pub(crate) fn tell_scheduler<'a>(
        &self,
        views: impl IntoIterator<Item = &'a UnitView>,
        control: &Control,
    ) -> Result<()> {
        let jobs = views.into_iter().filter_map(|view| self.queued(view).transpose());
        self.control_jobs(&jobs.collect::<Result<Vec<_>>>()?, control)
    }

    /// Has these units' supervisors look at the folder now. On a file server they seldom do unasked.
    pub(crate) fn wake<'a>(&self, views: impl IntoIterator<Item = &'a UnitView>) {
        if self.folder.is_shared()
            && let Err(error) = self.tell_scheduler(views, &Control::Signal(WAKE_SIGNAL))
            && error.kind() != ErrorKind::Refused
        {
            sendoff_store::warn!("job {} may take half a minute to notice: {error}", self.spec.id);
        }
    }

    pub(crate) fn control_jobs(&self, jobs: &[Queued], control: &Control) -> Result<()> {
        let done = if jobs.is_empty() { Ok(()) } else { self.backend.control(jobs, control) };
        if done.is_err() && matches!(control, Control::Cancel) {
            self.note_unsent_cancel();
        }
        done
    }

    /// The error that follows says what is wrong, so a failure to write the note adds nothing.
    pub(crate) fn note_unsent_cancel(&self) {
        let _ = files::touch(&self.paths.unsent_cancel());
    }
}
