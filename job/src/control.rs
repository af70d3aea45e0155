//! What a user does to a job that exists: cancel, hold, restart and the like.

use std::sync::Arc;

use jiff::Timestamp;
use sendoff_backend::{Control, HELD_BY_USER, Queued, Settings};
use sendoff_store::{
    ErrorKind, Result, Selection, error, files,
    packed::{FinalState, PackedRun, PackedRunDir},
    unit::{Hold, RequeueRequest, StopMarker, Submission},
};

use super::{
    Batch, Patience, StoredJob, UnitView, create::new_pass, dispatch::too_many_jobs, environment,
    view::Update,
};

/// What a job is made of, which a restart cannot change.
const FIXED: [&str; 3] = ["codec", "snapshot", "resume_from"];

/// Items that restart with the same settings and environment.
struct Group {
    options: Settings,
    like: Arc<Batch>,
    items: Selection,
    /// Those that had completed, and so start without their checkpoints.
    fresh: Selection,
    /// One for each item, unless they are packed.
    views: Vec<UnitView>,
}

impl Group {
    fn add(&mut self, item: u64, has_completed: bool) {
        self.items.push(item);
        if has_completed {
            self.fresh.push(item);
        }
    }
}

impl StoredJob {
    fn unfinished(&self, units: impl IntoIterator<Item = u64>) -> Result<Vec<UnitView>> {
        let views = units.into_iter().map(|index| self.read_unit(index));
        views.filter(|view| !view.as_ref().is_ok_and(UnitView::is_finished)).collect()
    }

    pub(super) fn queued<'a>(
        &self,
        views: impl IntoIterator<Item = &'a UnitView>,
    ) -> Result<Vec<Queued>> {
        views
            .into_iter()
            .filter_map(|view| {
                Some(self.scheduler_job(view).transpose()?.map(|place| place.queued))
            })
            .collect()
    }

    /// The units that a control of one item, or of the whole job, applies to.
    fn units_for(&self, item: Option<u64>, verb: &str) -> Result<std::ops::Range<u64>> {
        match item {
            None => Ok(0..self.unit_count()?),
            Some(_) if self.is_packed() => Err(error::invalid(format!(
                "an item of a packed map has no scheduler job of its own to {verb}; {verb} the array, {}",
                self.spec.id
            ))),
            Some(index) => Ok(index..index + 1),
        }
    }

    /// Cancels one item, or all. What has finished stays as it is.
    pub fn cancel(&self, item: Option<u64>) -> Result<()> {
        match item {
            Some(index) if self.is_packed() => self.packed().cancel(index),
            Some(index) if self.spec.shape.is_array() => {
                for view in self.unfinished([index])?.iter().filter(|view| view.attempts() == 0) {
                    view.unit.mark_cancelled_alone(view.submission.run)?;
                }
                self.cancel_units([index], StopMarker::Cancelled)
            }
            _ => self.cancel_units(self.units_for(item, "cancel")?, StopMarker::Cancelled),
        }
    }

    pub(super) fn cancel_units(
        &self,
        units: impl IntoIterator<Item = u64>,
        marker: StopMarker,
    ) -> Result<()> {
        let banned = self.unfinished(units)?;
        // The marker comes first: whatever the scheduler does next, no attempt starts the task.
        banned.iter().try_for_each(|view| view.unit.mark_stopped(view.submission.run, marker))?;
        let views = self.unfinished(banned.iter().map(|view| view.index))?;
        let views: Vec<UnitView> =
            views.into_iter().filter(|view| view.stop_marker().is_some()).collect();
        let told = self.tell(&self.queued(&views)?, &Control::Cancel);
        for view in &views {
            // A supervisor commits the outcome itself, once its task has saved and is gone.
            match view.is_underway()? {
                true => files::sync_dir(view.unit.dir()),
                false => self.commit(view, view.stop_marker().map(Into::into))?,
            }
        }
        told.map_err(|cause| {
            let message = format!(
                "job {} is cancelled and will not go on, but is still in the queue: {cause}",
                self.spec.id
            );
            error::new(cause.kind(), message)
        })
    }

    pub(super) fn tell(&self, jobs: &[Queued], control: &Control) -> Result<()> {
        if jobs.is_empty() { Ok(()) } else { self.backend.control(jobs, control) }
    }

    /// Applies a control other than `Cancel` to one item, or to those of the job that it suits.
    pub fn control(&self, item: Option<u64>, control: Control) -> Result<()> {
        let done = self.apply_control(item, &control);
        crate::poller::hurry();
        crate::poller::changed();
        done
    }

    pub fn restart(
        self: &Arc<Self>,
        items: Selection,
        changes: Box<Settings>,
    ) -> Result<Vec<Batch>> {
        let batches = self.restart_items(&items, Settings { login: None, ..*changes })?;
        self.tend();
        Ok(batches)
    }

    pub fn failed_items(&self) -> Result<Selection> {
        self.counts()?;
        let mut failed = Selection::default();
        self.final_states(self.items(None), |item, final_state| {
            if matches!(final_state, Some(FinalState::Failed | FinalState::Cancelled)) {
                failed.push(item);
            }
        })?;
        Ok(failed)
    }

    fn apply_control(&self, item: Option<u64>, control: &Control) -> Result<()> {
        let (verb, needs_running) = match control {
            Control::Cancel => return self.cancel(item),
            Control::Hold => ("hold", false),
            Control::Release => ("release", false),
            Control::Update(_) => ("update", false),
            Control::Requeue { .. } => ("requeue", true),
            Control::Signal(_) => ("signal", true),
        };
        let id = item.map_or(self.spec.id, |index| self.item_id(index));
        let refuse = |why: &str| {
            Err(error::new(ErrorKind::Refused, format!("cannot {verb} job {id}: {why}")))
        };
        let mut views = Vec::new();
        for seen in super::observe(self.units_for(item, verb)?.map(|index| (self, index)), true)? {
            if !seen.view.is_finished() && seen.view.stop_marker().is_none() {
                views.push((seen.is_running()?, seen.view));
            }
        }
        if views.is_empty() {
            return refuse("it has ended; restart it to run it again");
        }
        let views: Vec<UnitView> = views
            .into_iter()
            .filter(|(runs, _)| *runs == needs_running)
            .map(|(_, view)| view)
            .collect();
        match control {
            Control::Update(options) => views.iter().try_for_each(|view| {
                let mut merged = self.settings(view)?;
                merged.validate_update(options)?;
                merged.overlay((**options).clone());
                merged.validate()
            })?,
            // It is in the queue already.
            Control::Requeue { hold: true } if views.is_empty() => {
                return self.apply_control(item, &Control::Hold);
            }
            _ => {}
        }
        match (views.is_empty(), control) {
            (true, Control::Signal(_)) => return refuse("it is not running"),
            (true, Control::Hold | Control::Update(_)) => {
                return refuse("it is running; requeue it with a hold first");
            }
            _ => {}
        }
        let (mut jobs, mut backlog) = (Vec::new(), Vec::new());
        for view in &views {
            match self.scheduler_job(view)? {
                Some(place) => jobs.push(place.queued),
                None => backlog.push(view),
            }
        }
        // Only the scheduler can say whether it takes an update.
        if jobs.is_empty() && matches!(control, Control::Update(_)) {
            return refuse("it is still being submitted; try again when that is done");
        }
        match (self.tell(&jobs, control), control) {
            (Err(error), &Control::Requeue { hold }) if error.kind() == ErrorKind::Refused => {
                let recall =
                    |view: &UnitView| view.unit.claim(view.attempts(), &RequeueRequest { hold });
                return views.iter().try_for_each(|view| recall(view).map(drop));
            }
            (told, _) => told?,
        }
        views.iter().try_for_each(|view| self.record(view, control, item.is_some()))?;
        self.tell(&self.queued(backlog)?, control)
    }

    fn record(&self, view: &UnitView, control: &Control, is_alone: bool) -> Result<()> {
        let held = matches!(control, Control::Hold);
        match control {
            Control::Hold | Control::Release if self.was_held(view)? != held => {
                let hold = view.hold_record(held, held.then(|| HELD_BY_USER.into()));
                view.record_hold(&Hold { is_alone, ..hold })
            }
            Control::Update(options) => {
                let update =
                    Update { submission: view.submission_number, options: (**options).clone() };
                let mut number = view.listing.last::<Update>() + 1;
                while !view.unit.claim(number, &update)? {
                    number += 1;
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Opens a new run of finished items, with `changes` on top of their settings.
    /// Returns a batch for each set of settings among them.
    fn restart_items(&self, items: &Selection, mut changes: Settings) -> Result<Vec<Batch>> {
        if items.is_empty() {
            return Ok(Vec::new());
        }
        if let Some(name) = changes.names().into_iter().find(|name| FIXED.contains(name)) {
            return Err(error::invalid(format!(
                "a restart cannot change `{name}`; submit a new job, with resume_from"
            )));
        }
        if !self.is_packed() && changes.workers.is_some() {
            return Err(error::invalid(
                "a restart cannot pack a job that had no `workers`; map its items again",
            ));
        }
        environment::anchor_paths(&mut changes)?;
        self.check_references(&changes)?;
        let groups = self.group(items, &changes)?;
        // Settings that are refused must not cost any item its outcome, so all are checked first.
        let mut batches = Vec::new();
        for group in &groups {
            batches.push(self.batch_for(group)?);
        }
        let mut previous = Vec::new();
        for (group, batch) in groups.into_iter().zip(&mut batches) {
            if batch.options.max_running.is_some() {
                batch.behind = previous;
            }
            match self.is_packed() {
                true => self.restart_packed(group, batch)?,
                false => self.restart_units(group, batch)?,
            }
            previous = self.frontier(batch)?.1;
        }
        Ok(batches)
    }

    /// Sorts finished items by what they would be restarted with.
    fn group(&self, items: &Selection, changes: &Settings) -> Result<Vec<Group>> {
        let mut groups: Vec<Group> = Vec::new();
        let join = |groups: &mut Vec<Group>, like: &UnitView| -> Result<usize> {
            let mut options = self.settings(like)?;
            (options.hold, options.begin) = (None, None);
            options.overlay(changes.clone());
            let like = self.batch(&like.submission.batch)?;
            let fits = |group: &Group| {
                group.options == options && group.like.environment == like.environment
            };
            Ok(groups.iter().position(fits).unwrap_or_else(|| {
                let (items, fresh, views) = Default::default();
                groups.push(Group { options, like, items, fresh, views });
                groups.len() - 1
            }))
        };
        if !self.is_packed() {
            for index in items.iter() {
                let view = self.read_unit(index)?;
                let outcome = view.outcome()?.ok_or_else(|| self.still_going(index))?;
                let at = join(&mut groups, &view)?;
                groups[at].add(index, outcome.failure.is_none());
                groups[at].views.push(view);
            }
            return Ok(groups);
        }
        let (passes, mut of_pass) = (self.packed().runs()?.to_vec(), Vec::new());
        for pass in passes {
            of_pass.push((join(&mut groups, &self.read_unit(pass.workers.start)?)?, pass));
        }
        let mut reader = self.packed();
        for index in items.iter() {
            let final_state = reader.final_state(index)?.ok_or_else(|| self.still_going(index))?;
            let latest = of_pass.iter().rfind(|(_, pass)| pass.items.position(index).is_some());
            let (at, _) = latest.ok_or_else(|| self.still_going(index))?;
            groups[*at].add(index, final_state == FinalState::Completed);
        }
        groups.retain(|group| !group.items.is_empty());
        Ok(groups)
    }

    /// A batch that the scheduler would take. A packed one's workers get their numbers later.
    fn batch_for(&self, group: &Group) -> Result<Batch> {
        group.options.validate()?;
        self.backend.accept(&group.options)?;
        let units = match group.options.workers {
            Some(workers) => (0..group.items.len().min(workers.into())).into(),
            None => group.items.clone(),
        };
        let mut batch = group.like.again(units, group.options.clone());
        if batch.units.len() > batch.options.jobs_allowed() {
            return Err(too_many_jobs(batch.options.jobs_allowed()));
        }
        if batch.options.env.is_some() {
            let variables = environment::read(&self.dir.join(&batch.environment))?;
            batch.environment = Self::batch_file(&batch.name, environment::FIRST_FILE);
            environment::write(
                &self.dir.join(&batch.environment),
                &environment::extract(variables, &mut batch.options),
            )?;
        }
        match self.backend.would_take(&self.launch(&batch, 0, 1)?) {
            Err(error) if error.kind() != ErrorKind::Unreachable => Err(error),
            _ => Ok(batch),
        }
    }

    fn still_going(&self, index: u64) -> sendoff_store::Error {
        let message =
            format!("job {} has not ended; wait for it, or cancel it first", self.item_id(index));
        error::new(ErrorKind::Refused, message)
    }

    fn restart_units(&self, group: Group, batch: &Batch) -> Result<()> {
        self.open_run(batch, || {
            let mut is_any_ours = false;
            for (position, view) in (0..).zip(&group.views) {
                let run = view.submission.run + 1;
                let submission = Submission {
                    run,
                    generation: group
                        .fresh
                        .position(view.index)
                        .map_or(view.submission.generation, |_| run),
                    batch: batch.name.clone(),
                    position,
                    time: Timestamp::now(),
                    after_attempt: view.attempts(),
                };
                is_any_ours |= view.unit.claim(view.submission_number + 1, &submission)?;
            }
            Ok(is_any_ours)
        })
    }

    fn restart_packed(&self, group: Group, batch: &mut Batch) -> Result<()> {
        let raced = || {
            error::new(ErrorKind::Refused, "another restart of this array came first; try again")
        };
        let mut reader = self.packed();
        let last = reader.runs()?.last().cloned().ok_or_else(|| self.still_going(0))?;
        // As of that pass, so that of two restarts at once only one runs an item.
        for index in group.items.iter() {
            reader.final_state(index)?.ok_or_else(raced)?;
        }
        drop(reader);
        batch.units = (last.workers.end..last.workers.end + batch.units.len()).into();
        let pass =
            PackedRun { fresh: group.fresh, ..new_pass(last.number + 1, group.items, batch) };
        self.open_run(batch, || match PackedRunDir::of(&self.dir, pass.number).claim(&pass)? {
            true => Ok(true),
            false => Err(raced()),
        })
    }

    /// Queues the batch if `claim` wins anything for it.
    fn open_run(&self, batch: &Batch, claim: impl FnOnce() -> Result<bool>) -> Result<()> {
        self.write_batch(batch)?;
        let _in_hand = self.take_in_hand(&batch.name);
        let claimed = claim();
        files::touch(&self.dir.join("restarts").join(&batch.name))?;
        self.hold_on(&batch.options)?;
        if claimed? { self.dispatch_or_fail(batch, Patience::Wait) } else { Ok(()) }
    }
}
