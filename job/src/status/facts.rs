//! Gathering an [`Info`].

use sendoff_backend::options_of;
use sendoff_store::{Failure, FinalState, Result, Selection, files};

use crate::{Info, Progress, State, StoredJob, info, items::only, reconcile::Observation, value};

impl StoredJob {
    pub fn info(&self, item: Option<u64>) -> Result<Info> {
        let Some(item) = self.named_item(item) else { return self.own_info(None) };
        let (origin, theirs) = self.origin(item)?;
        let (info, id) = (origin.own_info(Some(theirs))?, self.item_id(item));
        Ok(match info.id == id {
            true => info,
            false => Info {
                id,
                origin: Some(info.id),
                submitted: self.spec.submitted.into(),
                reused: 1,
                ..info
            },
        })
    }

    /// Of one of its own items, or of the whole array.
    fn own_info(&self, item: Option<u64>) -> Result<Info> {
        let (spec, units) = (&self.spec, self.units_of(item)?);
        let seen = self.observe_with_status(&units)?;
        // What has just been seen is used again, so that the state agrees with the scheduler's words.
        let unit_states = |asked: &Selection| match *asked == units {
            true => seen.iter().map(Observation::state).collect(),
            false => self.unit_states(asked),
        };
        let (state, counts) = match item {
            Some(item) => (self.own_state(item, &unit_states)?, None),
            None => self.counts_by(&unit_states).map(|counts| (counts.state(), Some(counts)))?,
        };
        let is_typical = |seen: &&Observation| seen.state().is_ok_and(|own| own == state);
        let typical = seen.iter().filter(|seen| seen.status().is_some()).find(is_typical);
        let status =
            typical.or(seen.first()).filter(|_| !state.is_finished()).and_then(Observation::status);
        let options = match seen.iter().max_by_key(|seen| seen.view.submission.time) {
            Some(latest) => self.settings(&latest.view)?,
            None => spec.options.clone(),
        };
        let failed = self.first_failure(item, state)?;
        let typed = failed.as_ref().and_then(|(job, item, why)| job.typed_error(*item, why));
        let mut info = Info {
            id: self.id(item),
            name: options.name.clone(),
            key: spec.key.clone(),
            cache: spec.cache.clone(),
            origin: None,
            reused: item.map_or((spec.len - self.storage.files().own.len()) as usize, |_| 0),
            executor: spec.backend.name().to_owned(),
            command: item.map_or(Ok(spec.command.clone()), |item| self.command_of(item))?,
            state,
            // A parent that cannot be read must not hide its child.
            stale: self.is_stale(item).unwrap_or(false),
            error_line: failed.as_ref().and_then(|(job, item, why)| job.error_line(*item, why)),
            error: typed.as_ref().and_then(value::of_typed_error),
            failure: failed.map(|(.., failure)| failure),
            warning: self.warning(item, &seen),
            counts,
            scheduler_id: match item {
                Some(item) => self.scheduler_id(item)?,
                None => self.first_scheduler_ids()?.into_iter().next(),
            },
            scheduler_state: status.map(|status| status.state.clone()),
            reason: status.and_then(|status| status.reason.clone()),
            nodes: Vec::new(),
            ranks: options.ranks(),
            run: 1,
            attempts: 0,
            submitted: spec.submitted.into(),
            started: None,
            ended: None,
            run_time: None,
            cpu_time: None,
            peak_memory: None,
            usage: seen
                .first()
                .filter(|_| item.is_some() && state == State::Running)
                .and_then(|it| info::usage(&it.view)),
            progress: item.and_then(|item| self.progress(item)),
            metrics: item
                .and_then(|item| self.latest_metrics(item, seen.first().map(|it| &it.view))),
            options: options_of(options),
        };
        if let Some(item) = item {
            self.storage.add_to_info(&mut info, item, seen.first().map(|seen| &seen.view))?;
        } else {
            seen.iter().try_for_each(|seen| info::add_unit(&mut info, &seen.view))?;
            self.storage.add_to_array_info(&mut info)?;
            info.nodes.sort();
            info.nodes.dedup();
        }
        info.ended = info.ended.filter(|_| state.is_finished());
        Ok(info)
    }

    /// One of its own items, or the array's first that is in `state`: its origin, its index there and its failure.
    fn first_failure(
        &self,
        item: Option<u64>,
        state: State,
    ) -> Result<Option<(&Self, u64, Failure)>> {
        let first = match (item, state) {
            (Some(item), State::Pruned) => return Ok(Some((self, item, Failure::Pruned))),
            (Some(item), State::Failed | State::Cancelled) => Some((self, item)),
            (None, State::Failed | State::Cancelled) => {
                let is_so =
                    |_, own: Result<Option<FinalState>>| Ok(own?.map(State::from) == Some(state));
                let first = self.select(&[self.items(None)], is_so)?.get(0);
                first.map(|item| self.origin(item)).transpose()?
            }
            _ => None,
        };
        let failure = |job: &Self, item| job.storage.outcomes(&only(item), 0).pop()?.ok()?.err();
        Ok(first.and_then(|(job, item)| Some((job, item, failure(job, item)?))))
    }

    fn progress(&self, item: u64) -> Option<Progress> {
        let text = String::from_utf8(files::read(&self.item(item).progress()).ok()??).ok()?;
        let (done, total) = text.trim_end().lines().next_back()?.split_once('/')?;
        Some(Progress { done: done.trim().parse().ok()?, total: total.trim().parse().ok()? })
    }
}
