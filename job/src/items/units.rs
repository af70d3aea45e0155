//! Items that are units: each has a scheduler job and a folder of its own. A single job is one such item.

use std::ops::Range;

use jiff::Timestamp;
use sendoff_store::{
    Attempt, Ending, Entry, Failure, FinalState, JobDir, Result, Sealed, Selection, Stream,
    Submission, Tally, Unit, files::Moment, job_dir::FIRST_BATCH,
};

use super::storage::{
    Encoded, ItemOutcome, Items, JobFiles, LogPart, LogParts, Restart, UnitStates, VisitFinished,
    VisitState, WriteBatch,
};
use crate::{Batch, Info, State, UnitView, info};

/// With more spans than this, listing which items have folders is cheaper than trying each.
const FEW_SPANS: usize = 16;

pub struct UnitItems(pub JobFiles);

impl UnitItems {
    fn final_state(&self, item: u64) -> Result<Option<FinalState>> {
        Ok(self.read_unit(item)?.outcome()?.map(|outcome| FinalState::of(outcome.failure.as_ref())))
    }

    fn outcome(&self, item: u64, rank: u32) -> Result<Option<Result<Encoded, Failure>>> {
        let view = self.read_unit(item)?;
        let Some(outcome) = view.outcome()? else { return Ok(None) };
        let path = view.unit.result(outcome.attempt.unwrap_or(0), rank);
        Ok(Some(match outcome.failure {
            Some(failure) => Err(failure),
            None => Ok(Encoded::File(Sealed::open(&path)?.into())),
        }))
    }

    /// True if the item has completed, and its results are not listed but may yet be.
    fn is_late(&self, item: u64) -> Result<bool> {
        let view = self.read_unit(item)?;
        let completed = view.outcome()?.filter(|outcome| outcome.failure.is_none());
        let Some(number) = completed.and_then(|outcome| outcome.attempt) else { return Ok(false) };
        Ok(!view.listing.has_results(&view.unit.read(number)?)
            && self.0.late.may_appear(&view.unit.result(number, 0)))
    }
}

impl Items for UnitItems {
    fn files(&self) -> &JobFiles {
        &self.0
    }

    fn unit(&self, index: u64) -> Unit {
        self.0.dir.item(self.0.is_array.then_some(index))
    }

    fn unit_in_shell(&self, variable: &str) -> String {
        JobDir::item_in_shell(variable)
    }

    fn unit_count(&self) -> Result<u64> {
        Ok(self.0.len)
    }

    fn first_submission(&self, unit: u64) -> Result<Submission> {
        Ok(Submission::first(FIRST_BATCH, unit, self.0.submitted))
    }

    fn unit_of(&self, item: u64) -> Result<Option<u64>> {
        Ok(Some(item))
    }

    fn item_of(&self, unit: u64) -> Option<u64> {
        Some(unit)
    }

    fn units_for(&self, items: Range<u64>) -> Result<Range<u64>> {
        Ok(items)
    }

    fn unit_to_control(&self, item: u64, _verb: &str) -> Result<u64> {
        Ok(item)
    }

    fn cancel_alone(&self, item: u64) -> Result<Option<u64>> {
        let view = self.read_unit(item)?;
        if !view.is_finished() && view.attempts() == 0 {
            view.unit.mark_cancelled_alone(view.submission.run)?;
        }
        Ok(Some(item))
    }

    fn final_states(&self, mut items: Range<u64>, visit: VisitState) -> Result<()> {
        let _moment = (items.end - items.start > FEW_SPANS as u64).then(Moment::begin);
        items.try_for_each(|item| visit(item, self.final_state(item)))
    }

    fn tally(&self, items: Range<u64>) -> Result<Tally> {
        let mut tally = Tally::default();
        self.final_states(items, &mut |_, state| state.map(|state| tally.count(state)))?;
        Ok(tally)
    }

    fn first_unfinished(&self, spans: &[Range<u64>]) -> Result<Vec<u64>> {
        // An item that has not begun has no folder, so one listing answers for a thousand.
        let list = || self.0.dir.items_with_folders(self.0.len);
        let begun = (spans.len() > FEW_SPANS).then(list).transpose()?;
        if begun.as_ref().is_some_and(|begun| begun.is_empty()) {
            self.0.check_exists()?;
        }
        // An item whose files cannot be read has that error as its outcome.
        let is_unfinished = |item: &u64| {
            begun.as_ref().is_some_and(|begun| !begun.contains(item))
                || self.read_unit(*item).is_ok_and(|view| !view.is_finished())
        };
        Ok(spans.iter().map(|span| span.clone().find(is_unfinished).unwrap_or(span.end)).collect())
    }

    fn first_late(&self, items: Range<u64>) -> Result<u64> {
        Ok(items.clone().find(|item| self.is_late(*item).unwrap_or(false)).unwrap_or(items.end))
    }

    fn strides(&self) -> Result<Vec<Range<u64>>> {
        Ok((0..self.0.len).map(|item| item..item + 1).collect())
    }

    fn outcomes(&self, items: Range<u64>, rank: u32) -> Vec<ItemOutcome> {
        items.take(1).filter_map(|item| self.outcome(item, rank).transpose()).collect()
    }

    fn ranks(&self, item: u64) -> Result<u32> {
        let view = self.read_unit(item)?;
        let attempt = view.outcome()?.and_then(|outcome| outcome.attempt);
        attempt.map_or(Ok(1), |number| Ok(view.unit.read::<Attempt>(number)?.world_size))
    }

    fn failed_at(&self, item: u64) -> Result<(u32, Option<String>)> {
        let outcome = self.read_unit(item)?.outcome()?;
        Ok(outcome.map_or((0, None), |outcome| (outcome.rank, outcome.node)))
    }

    fn log_parts(&self, item: u64, stream: Stream, rank: u32) -> Result<LogParts> {
        Ok(vec![(self.unit(item).log(stream, rank), 0..u64::MAX)])
    }

    fn failed_log(&self, item: u64, errors: Stream) -> Result<Option<LogPart>> {
        let view = self.read_unit(item)?;
        let Some(outcome) = view.outcome()? else { return Ok(None) };
        let Some((attempt, failure)) = outcome.attempt.zip(outcome.failure) else {
            return Ok(None);
        };
        // A start that is killed during its setup fails the run without an attempt of its own.
        if view.ending(attempt)?.is_some_and(|ending| ending != Ending::Failed(failure)) {
            return Ok(None);
        }
        let journal = view.journal_of_rank(attempt, outcome.rank)?;
        let recorded = journal.0.iter().find_map(|line| match line.entry {
            Entry::LogStart { offset } => Some(offset),
            _ => None,
        });
        let start = recorded.or((attempt == 1).then_some(0));
        Ok(start.map(|start| (view.unit.log(errors, outcome.rank), start..u64::MAX)))
    }

    fn checkpoint_generation(&self, item: u64) -> Result<u32> {
        Ok(self.read_unit(item)?.submission.generation)
    }

    fn state(&self, item: u64, unit_states: UnitStates) -> Result<State> {
        Ok(unit_states(item..item + 1)?[0])
    }

    fn states(&self, unit_states: UnitStates, visit: &mut dyn FnMut(usize, State)) -> Result<()> {
        unit_states(0..self.0.len)?.into_iter().for_each(|state| visit(1, state));
        Ok(())
    }

    fn add_to_info(&self, info: &mut Info, _item: u64, unit: Option<&UnitView>) -> Result<()> {
        unit.map_or(Ok(()), |view| info::add_unit(info, view))
    }

    fn visit_finished(&self, items: &Selection, visit: VisitFinished) -> Result<()> {
        items.iter().try_for_each(|item| {
            let view = self.read_unit(item)?;
            let outcome = view.outcome()?.ok_or_else(|| self.0.not_ended(item))?;
            visit(item, outcome.failure.is_none(), &view)
        })
    }

    fn restart(&self, restart: Restart, batch: &mut Batch, write: WriteBatch) -> Result<bool> {
        write(batch)?;
        let mut is_any_taken = false;
        for (position, view) in (0..).zip(&restart.units) {
            let (run, is_fresh) =
                (view.submission.run + 1, restart.fresh.position(view.index).is_some());
            let submission = Submission {
                run,
                generation: if is_fresh { run } else { view.submission.generation },
                batch: batch.name.clone(),
                position,
                time: Timestamp::now(),
                after_attempt: view.attempts(),
            };
            is_any_taken |= view.unit.claim(view.submission_number + 1, &submission)?;
        }
        Ok(is_any_taken)
    }
}
