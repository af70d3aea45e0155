//! Opening a new run of items that have finished.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use sendoff_backend::{SchedulerId, Settings};
use sendoff_store::{
    ErrorKind, Failure, FinalState, JobId, Result, Selection, bail, job_dir, notice,
};

use super::fit;
use crate::{
    Batch, StoredJob, UnitView,
    dependencies::check_parents,
    environment,
    items::Restart,
    origins::Share,
    submit::{WhenFull, check_job_count},
};

/// The options that decide what is in a job's folder, which a restart cannot change.
const FIXED: [&str; 4] = ["codec", "snapshot", "resume_from", "array"];

/// Items that restart with the same settings and environment.
struct RestartGroup {
    options: Settings,
    /// A batch that has the environment.
    earlier: Arc<Batch>,
    restart: Restart,
}

impl StoredJob {
    /// The items that have failed or were cancelled. One that cannot be read is left out, with a warning.
    pub fn failed_items(&self) -> Result<Selection> {
        // This gives an outcome to items that have died unseen. Its errors come up again below.
        for Share { origin, theirs, .. } in self.shares_of(None)? {
            origin.observe_each(origin.storage.units_for(&theirs)?.iter(), false);
        }
        self.select(&[self.items(None)], |item, state| match state {
            Err(error) if error.kind() == ErrorKind::Data => {
                sendoff_store::warn!("job {} is not restarted: {error}", self.item_id(item));
                Ok(false)
            }
            state => Ok(matches!(state?, Some(FinalState::Failed | FinalState::Cancelled))),
        })
    }

    /// What a restart of one item takes, or of the whole array, whose pruned items stay so.
    pub fn items_to_restart(&self, item: Option<u64>) -> Result<Selection> {
        let is_taken =
            |_, state| Ok(item.is_some() || !matches!(state, Ok(Some(FinalState::Pruned))));
        self.select(&[self.items(item)], is_taken)
    }

    /// Restarts each item in the job that computes it, and gives each new batch with its job.
    pub fn restart(
        self: &Arc<Self>,
        items: Selection,
        changes: Box<Settings>,
    ) -> Result<Vec<(JobId, Batch)>> {
        let (shares, mut batches) = (self.shares(&Vec::from_iter(items.spans()))?, Vec::new());
        for share in shares.iter().filter(|_| shares.len() > 1) {
            // An item that has not ended must not leave the others restarted.
            share.origin.storage.visit_finished(&share.their_items(), &mut |_, _, _| Ok(()))?;
        }
        for share in shares {
            let own =
                self.handle_of(share.origin)?.restart_own(share.their_items(), changes.clone())?;
            batches.extend(own.into_iter().map(|batch| (share.origin.spec.id, batch)));
        }
        Ok(batches)
    }

    /// Opens a new run of finished items, with `changes` on top of their settings.
    /// Returns a batch for each set of settings among them.
    fn restart_own(
        self: &Arc<Self>,
        items: Selection,
        changes: Box<Settings>,
    ) -> Result<Vec<Batch>> {
        if items.is_empty() {
            return Ok(Vec::new());
        }
        let groups =
            self.group(&items, &self.check_changes(Settings { login: None, ..*changes })?)?;
        // Settings that are refused must not cost any item its outcome, so all are checked first.
        let mut batches =
            groups.iter().map(|group| self.batch_for(group)).collect::<Result<Vec<_>>>()?;
        let resumed_stale = self.mark_stale_states(&items, &groups)?;
        let pruned = self.paths.marked_pruned()?.into_iter();
        pruned
            .filter(|item| items.contains(*item))
            .try_for_each(|item| self.paths.unmark_pruned(item))?;
        let (mut previous, wait_singly) = (Vec::new(), self.has_unfinished_inputs()?);
        for (group, batch) in groups.into_iter().zip(&mut batches) {
            if batch.options.max_running.is_some() {
                batch.behind = previous;
            }
            batch.behind.extend(self.may_have_steps_left(&group.restart.units));
            let _sending = self.begin_sending(&batch.name);
            let is_any_taken =
                self.storage.restart(Restart { wait_singly, ..group.restart }, batch, &|batch| {
                    self.write_batch(batch)
                });
            self.paths.mark_restarted(&batch.name)?;
            self.keep_from_gc(&batch.options)?;
            self.track();
            if is_any_taken? {
                self.send_or_fail(batch, WhenFull::Wait)?;
            }
            previous = self.accepted(batch)?.1;
        }
        for item in self.paths.marked_stale()? {
            if items.contains(item) && !resumed_stale.contains(item) {
                self.paths.set_stale(item, false)?;
            }
        }
        self.unblock_after_sending();
        Ok(batches)
    }

    /// A stale item keeps its saved state, since that may be weeks of work, and so has to stay stale.
    fn mark_stale_states(&self, items: &Selection, groups: &[RestartGroup]) -> Result<Selection> {
        let mut marked = Selection::default();
        for item in self.stale_items(&Vec::from_iter(items.spans()))?.iter() {
            if !groups.iter().any(|group| group.restart.fresh.contains(item))
                && self.has_state(item)?
            {
                self.paths.set_stale(item, true)?;
                marked.push(item);
            }
        }
        if let Some(first) = marked.get(0) {
            notice::alert(format!(
                "job {} goes on from what it saved before a parent of it ran again, and stays stale; \
                 to start it over, submit it again",
                self.item_id(first)
            ));
        }
        Ok(marked)
    }

    /// The scheduler jobs of stopped scripts, whose steps on other nodes may be saving still.
    fn may_have_steps_left(&self, units: &[UnitView]) -> Vec<SchedulerId> {
        let job_of = |view: &UnitView| {
            let was_stopped = view.outcome().ok()??.failure == Some(Failure::Cancelled);
            let has_steps = self.settings(view).ok()?.is_stepless() && view.attempts() > 0;
            Some(self.queued(view).ok()??.id).filter(|_| was_stopped && has_steps)
        };
        units.iter().filter_map(job_of).collect()
    }

    /// Refuses what no restart can change, and makes the paths absolute.
    fn check_changes(&self, mut changes: Settings) -> Result<Settings> {
        self.spec.check_options_are_known(&changes)?;
        if let Some(name) = changes.names().into_iter().find(|name| FIXED.contains(name)) {
            bail!("a restart cannot change `{name}`; submit a new job, with resume_from");
        }
        if !self.is_packed() && changes.workers.is_some() {
            bail!("a restart cannot pack a job that had no `workers`; map its items again");
        }
        environment::anchor_paths(&mut changes)?;
        check_parents(&self.folder, &self.spec, &changes).map(|()| changes)
    }

    /// Sorts finished items by what they would be restarted with.
    fn group(&self, items: &Selection, changes: &Settings) -> Result<Vec<RestartGroup>> {
        let (mut groups, mut group_of_unit) = (Vec::<RestartGroup>::new(), HashMap::new());
        self.storage.visit_finished(items, &mut |item, has_completed, view| {
            if let Entry::Vacant(group_index) = group_of_unit.entry(view.index) {
                let mut options = Settings { hold: None, begin: None, ..self.settings(view)? };
                options.overlay(changes.clone());
                let earlier = self.batch(&view.submission.batch)?;
                let fits = |group: &RestartGroup| {
                    group.options == options && group.earlier.environment == earlier.environment
                };
                let at = groups.iter().position(fits).unwrap_or_else(|| {
                    groups.push(RestartGroup { options, earlier, restart: Restart::default() });
                    groups.len() - 1
                });
                groups[at].restart.units.push(view.clone());
                group_index.insert(at);
            }
            let restart = &mut groups[group_of_unit[&view.index]].restart;
            restart.items.push(item);
            if has_completed {
                restart.fresh.push(item);
            }
            Ok(())
        })?;
        Ok(groups)
    }

    /// The group's batch, if the scheduler would take it.
    fn batch_for(&self, group: &RestartGroup) -> Result<Batch> {
        sendoff_backend::validate(&group.options)?;
        self.backend.accept(&group.options)?;
        let mut options = group.options.clone();
        fit::check(&options, self.spec.shape, self.spec.len)?;
        fit::complete(&mut options, self.spec.shape);
        let units = Batch::units_to_run(&group.restart.items, &options);
        let mut batch = group.earlier.again(units, options);
        check_job_count(batch.units.len(), &batch.options)?;
        if batch.options.env.is_some() {
            let earlier = environment::read(&self.dir().join(&batch.environment))?;
            batch.environment = job_dir::environment_file(&batch.name);
            let variables = environment::extract(earlier, &mut batch.options);
            environment::write(&self.dir().join(&batch.environment), &variables)?;
        }
        match self.backend.would_take(&self.launch(&batch, 0..1)?) {
            Err(error) if error.kind() != ErrorKind::Unreachable => Err(error),
            _ => Ok(batch),
        }
    }
}
