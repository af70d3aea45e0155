//! Items that are units: each has a scheduler job and a folder of its own. A single job is one such item.

use std::ops::Range;

use jiff::Timestamp;
use sendoff_store::{
    Attachment, Attempt, Ending, Entry, Failure, FinalState, JobDir, Outcome, ParentRuns, Result,
    Sealed, Selection, Stream, Submission, Tally, Unit,
    files::{self, Moment},
    job_dir::FIRST_BATCH,
};

use super::storage::{
    Encoded, ItemOutcome, Items, JobFiles, LogPart, LogParts, Restart, Spans, UnitStates,
    VisitFinished, VisitState, VisitStates, WriteBatch, each,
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

    fn units(&self) -> Result<Selection> {
        Ok(self.0.own.clone())
    }

    fn first_submission(&self, unit: u64) -> Result<Submission> {
        let position = self.0.own.position(unit).unwrap_or(unit);
        Ok(Submission::first(FIRST_BATCH, position, self.0.submitted))
    }

    fn unit_of(&self, item: u64) -> Result<Option<u64>> {
        Ok(Some(item))
    }

    fn item_of(&self, unit: u64) -> Option<u64> {
        Some(unit)
    }

    fn units_for(&self, items: Spans) -> Result<Selection> {
        Ok(Selection::covering(items.iter().cloned()))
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

    fn final_states(&self, items: Spans, visit: VisitState) -> Result<()> {
        let _moment = each(items).nth(FEW_SPANS).map(|_| Moment::begin());
        each(items).try_for_each(|item| visit(item, self.final_state(item)))
    }

    fn tally(&self, items: Spans) -> Result<Tally> {
        let mut tally = Tally::default();
        self.final_states(items, &mut |_, state| state.map(|state| tally.count(state)))?;
        Ok(tally)
    }

    fn first_unfinished(&self, spans: Spans) -> Result<Vec<u64>> {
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

    fn stride_starts(&self) -> Result<Vec<u64>> {
        Ok(self.0.own.iter().collect())
    }

    fn outcomes(&self, items: Spans, rank: u32) -> Vec<ItemOutcome> {
        each(items).take(1).filter_map(|item| self.outcome(item, rank).transpose()).collect()
    }

    fn attachment(&self, item: u64, kind: Attachment) -> Result<Option<Vec<u8>>> {
        if kind != Attachment::TypedError {
            return Ok(None);
        }
        let view = self.read_unit(item)?;
        let file = |outcome: Outcome| Some(view.unit.typed_error(outcome.attempt?, outcome.rank));
        view.outcome()?.and_then(file).map_or(Ok(None), |path| files::read(&path))
    }

    fn attempts(&self, item: u64) -> Result<u32> {
        Ok(self.read_unit(item)?.attempts())
    }

    fn restarts(&self, items: Spans) -> Result<Vec<u32>> {
        each(items).map(|item| Ok(self.read_unit(item)?.submission.run.saturating_sub(1))).collect()
    }

    fn visit_parent_runs(
        &self,
        items: Spans,
        visit: &mut dyn FnMut(u64, &ParentRuns),
    ) -> Result<()> {
        for item in each(items) {
            let view = self.read_unit(item)?;
            let first = view.all::<Attempt>()?.into_iter().find(|it| it.run == view.submission.run);
            first.and_then(|first| first.parents).inspect(|parents| visit(item, parents));
        }
        Ok(())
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
        Ok(unit_states(&(item..item + 1).into())?[0])
    }

    fn states(&self, items: Spans, unit_states: UnitStates, visit: VisitStates) -> Result<()> {
        let units = self.units_for(items)?;
        let states = unit_states(&units)?;
        each(items)
            .filter_map(|item| units.position(item))
            .for_each(|at| visit(1, states[at as usize]));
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
