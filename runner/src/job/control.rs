//! What a user does to a job that exists: cancel, hold, restart and the like.

use jiff::Timestamp;
use sendoff_backend::{Control, Queued, Settings};
use sendoff_store::{
    ErrorKind, Result, Selection, error, files,
    packed::{PassDir, Verdict},
    unit::{Ban, Ticket},
};

use super::{
    Batch, Patience, StoredJob, View, create::new_pass, dispatch::too_many_jobs, environment,
    reconcile::record_hold, view::Update,
};

/// What a job is made of, which a restart cannot change.
const FIXED: [&str; 3] = ["codec", "snapshot", "resume_from"];

impl StoredJob {
    fn unfinished(&self, units: impl IntoIterator<Item = u64>) -> Result<Vec<View>> {
        let views = units.into_iter().map(|index| self.look(index));
        views.filter(|view| !view.as_ref().is_ok_and(View::is_finished)).collect()
    }

    fn queued<'a>(&self, views: impl IntoIterator<Item = &'a View>) -> Result<Vec<Queued>> {
        views
            .into_iter()
            .filter_map(|view| Some(self.place(view).transpose()?.map(|place| place.queued)))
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
            _ => self.cancel_units(self.units_for(item, "cancel")?, Ban::Cancelled),
        }
    }

    pub(super) fn cancel_units(
        &self,
        units: impl IntoIterator<Item = u64>,
        ban: Ban,
    ) -> Result<()> {
        let banned = self.unfinished(units)?;
        // The marker comes first: whatever the scheduler does next, no attempt starts the task.
        banned.iter().try_for_each(|view| view.unit.ban(view.ticket.run, ban))?;
        let views = self.unfinished(banned.iter().map(|view| view.index))?;
        let views: Vec<View> = views.into_iter().filter(|view| view.ban().is_some()).collect();
        let told = self.tell(&self.queued(&views)?, &Control::Cancel);
        for view in &views {
            // A supervisor commits the outcome itself, once its task has saved and is gone.
            match view.is_underway()? {
                true => files::sync_dir(view.unit.dir()),
                false => self.commit(view, view.ban().map(Into::into))?,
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
    pub fn control(&self, item: Option<u64>, control: &Control) -> Result<()> {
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
            if !seen.view.is_finished() && seen.view.ban().is_none() {
                views.push((seen.is_running()?, seen.view));
            }
        }
        if views.is_empty() {
            return refuse("it has ended; restart it to run it again");
        }
        let views: Vec<View> = views
            .into_iter()
            .filter(|(runs, _)| *runs == needs_running)
            .map(|(_, view)| view)
            .collect();
        match control {
            Control::Update(options) => views.iter().try_for_each(|view| {
                let mut merged = self.settings(view)?;
                merged.overlay((**options).clone());
                merged.validate()
            })?,
            // It is in the queue already.
            Control::Requeue { hold: true } if views.is_empty() => {
                return self.control(item, &Control::Hold);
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
        let jobs = self.queued(&views)?;
        if jobs.len() < views.len() {
            return refuse("it is still being submitted; try again when that is done");
        }
        self.tell(&jobs, control)?;
        views.iter().try_for_each(|view| self.record(view, control))
    }

    fn record(&self, view: &View, control: &Control) -> Result<()> {
        let held = matches!(control, Control::Hold);
        match control {
            Control::Hold | Control::Release if self.was_held(view)? != held => {
                record_hold(view, held, None)
            }
            Control::Update(options) => {
                let update = Update { ticket: view.ticket_number, options: (**options).clone() };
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
    /// Returns the batch, unless there was nothing to restart.
    pub fn restart(&self, items: &Selection, changes: Settings) -> Result<Option<Batch>> {
        let Some(first) = items.get(0) else { return Ok(None) };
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
        let batch = match self.is_packed() {
            true => self.restart_packed(items, changes)?,
            false => self.restart_units(&self.look(first)?, items, changes)?,
        };
        Ok(Some(batch))
    }

    fn batch_with(
        &self,
        like: &View,
        units: impl FnOnce(&Settings) -> Selection,
        mut changes: Settings,
    ) -> Result<Batch> {
        let mut options = self.settings(like)?;
        (options.hold, options.begin) = (None, None);
        environment::anchor_paths(&mut changes)?;
        self.check_references(&changes)?;
        options.overlay(changes);
        options.validate()?;
        self.backend.accept(&options)?;
        let mut batch = self.batch(&like.ticket.batch)?.again(units(&options), options);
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
        self.write_batch(&batch).map(|()| batch)
    }

    fn still_going(&self, index: u64) -> sendoff_store::Error {
        let message =
            format!("job {} has not ended; wait for it, or cancel it first", self.item_id(index));
        error::new(ErrorKind::Refused, message)
    }

    fn restart_units(&self, like: &View, items: &Selection, changes: Settings) -> Result<Batch> {
        let mut tickets = Vec::new();
        for index in items.iter() {
            let view = self.look(index)?;
            let outcome = view.outcome()?.ok_or_else(|| self.still_going(index))?;
            let run = view.ticket.run + 1;
            let life = if outcome.failure.is_none() { run } else { view.ticket.life };
            tickets.push((view.ticket_number + 1, run, life, view.attempts(), view.unit));
        }
        let batch = self.batch_with(like, |_| items.clone(), changes)?;
        self.open_run(&batch, || {
            let mut is_any_ours = false;
            for (position, (number, run, life, after_attempt, unit)) in (0..).zip(tickets) {
                let ticket = Ticket {
                    run,
                    life,
                    batch: batch.name.clone(),
                    position,
                    time: Timestamp::now(),
                    after_attempt,
                };
                is_any_ours |= unit.claim(number, &ticket)?;
            }
            Ok(is_any_ours)
        })?;
        Ok(batch)
    }

    fn restart_packed(&self, items: &Selection, changes: Settings) -> Result<Batch> {
        let mut fresh = Selection::default();
        let mut reader = self.packed();
        let last = reader.passes()?.last().cloned().ok_or_else(|| self.still_going(0))?;
        for index in items.iter() {
            if reader.verdict(index)?.ok_or_else(|| self.still_going(index))? == Verdict::Completed
            {
                fresh.push(index);
            }
        }
        drop(reader);
        let first = last.workers.end;
        let workers = |options: &Settings| {
            (first..first + items.len().min(options.workers.unwrap_or(1).into())).into()
        };
        let batch = self.batch_with(&self.look(last.workers.start)?, workers, changes)?;
        let pass = sendoff_store::packed::Pass {
            fresh,
            ..new_pass(last.number + 1, items.clone(), &batch)
        };
        self.open_run(&batch, || match PassDir::of(&self.dir, pass.number).claim(&pass)? {
            true => Ok(true),
            false => Err(error::new(
                ErrorKind::Refused,
                "another restart of this array came first; try again",
            )),
        })?;
        Ok(batch)
    }

    /// Queues the batch if `claim` wins anything for it.
    fn open_run(&self, batch: &Batch, claim: impl FnOnce() -> Result<bool>) -> Result<()> {
        // Settings that the scheduler refuses must not cost a job its outcome, so it is asked first.
        let count = batch.units.len().min(1);
        match self.backend.check(&self.launch(batch, 0, count)?) {
            Err(error) if error.kind() != ErrorKind::Unreachable && !is_queue_full(&error) => {
                return Err(error);
            }
            _ => {}
        }
        let _in_hand = self.take_in_hand(&batch.name);
        let claimed = claim();
        files::touch(&self.dir.join("restarts").join(&batch.name))?;
        if claimed? { self.dispatch_or_fail(batch, Patience::Wait) } else { Ok(()) }
    }
}

fn is_queue_full(error: &sendoff_store::Error) -> bool {
    error.to_string().contains("MaxSubmit")
}
