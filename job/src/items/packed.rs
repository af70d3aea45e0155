//! Items that are packed: the units are workers, which claim ranges of items as they go.

use std::{
    ops::Range,
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use jiff::Timestamp;
use sendoff_store::{
    Attachment, Claim, Failure, FinalState, JobDir, Outcome, PackedReader, PackedRun, PackedRunDir,
    ParentRuns, Result, Selection, Stream, Submission, Tally, Unit, err, files::Moment, lock,
};

use super::storage::{
    Encoded, ItemOutcome, Items, JobFiles, LogPart, LogParts, Restart, Spans, UnitStates,
    VisitFinished, VisitState, VisitStates, WriteBatch, each,
};
use crate::{Batch, Counts, Info, State, UnitView};

/// How many results, and how many bytes of them, are read at once.
const PAGE_ITEMS: usize = 4096;
const PAGE_BYTES: usize = 4 << 20;

/// A range's items run in order, so up to this many that wait for parents get a range each.
const MOST_SINGLE_RANGES: u64 = 2048;

/// The pause between two looks for records that a network file system shows late.
const LATE_PAUSE: Duration = Duration::from_millis(100);

pub struct PackedItems {
    files: JobFiles,
    reader: Mutex<PackedReader>,
}

impl PackedItems {
    pub fn new(files: JobFiles) -> Self {
        Self { reader: Mutex::new(PackedReader::new(files.dir.path())), files }
    }

    /// The reader, set to read the folder anew.
    fn reader(&self) -> MutexGuard<'_, PackedReader> {
        let mut reader = lock(&self.reader);
        reader.forget();
        reader
    }

    /// True while the records of some items may yet appear, though all their workers have completed.
    fn has_late_records(&self, reader: &mut PackedReader) -> Result<bool> {
        let late = &self.files.late;
        if !late.are_possible() {
            return Ok(false);
        }
        let has_completed = |worker| {
            // A worker has only one run, since a restart makes new workers.
            let outcome = self.unit(worker).read::<Outcome>(1);
            outcome.is_ok_and(|outcome| outcome.failure.is_none())
        };
        Ok(reader.closed_early()?.iter().any(|run| {
            run.workers.clone().all(has_completed)
                && late.may_appear(self.run_dir(run.number).path())
        }))
    }

    /// The reader, once no record can still appear. It is not locked while this sleeps.
    fn patient_reader(&self) -> Result<MutexGuard<'_, PackedReader>> {
        loop {
            let mut reader = self.reader();
            if !self.has_late_records(&mut reader)? {
                return Ok(reader);
            }
            drop(reader);
            std::thread::sleep(LATE_PAUSE);
            Moment::renew();
        }
    }

    fn run_dir(&self, number: u32) -> PackedRunDir {
        PackedRunDir::of(self.files.dir.path(), number)
    }

    /// Writes the run in which the batch's workers run these items, unless that number is taken.
    fn open_run(&self, number: u32, restart: Restart, batch: &Batch) -> Result<bool> {
        let Restart { items, fresh, wait_singly, .. } = restart;
        let slots = batch.units.len().saturating_mul(batch.options.slots.unwrap_or(1).into());
        self.run_dir(number).claim(&PackedRun {
            number,
            ends: match items.len() {
                len @ ..=MOST_SINGLE_RANGES if wait_singly => (1..=len).collect(),
                len => PackedRun::cut(len, slots),
            },
            items,
            fresh,
            workers: batch.units.spans().next().unwrap_or_default(),
            batch: batch.name.clone(),
            time: Timestamp::now(),
        })
    }

    /// Once the last worker of a run has ended, gives the items that are left their outcome.
    fn close_if_over(&self, run: &PackedRun) -> Result<()> {
        let mut failed: Option<Outcome> = None;
        for worker in run.workers.clone().rev() {
            let Some(outcome) = self.read_unit(worker)?.outcome()? else { return Ok(()) };
            if outcome.failure == Some(Failure::Cancelled)
                || failed.is_none() && outcome.failure.is_some()
            {
                failed = Some(outcome);
            }
        }
        // If every worker completed, an item can only be without a record through damage.
        let failure = Some(Failure::Lost { message: "its record is damaged; restart it".into() });
        let otherwise =
            Outcome { attempt: None, failure, rank: 0, node: None, time: Timestamp::now() };
        self.run_dir(run.number).close(&failed.unwrap_or(otherwise))
    }
}

/// The state of the worker that holds a claim, if that worker has started.
fn state_of_holder(claim: &Claim, workers: &[State]) -> Option<State> {
    let state = workers.get(claim.worker as usize).copied();
    state.filter(|state| matches!(state, State::Running | State::Suspended))
}

/// The state of the items that no worker is running.
fn waiting_state(workers: &[State]) -> State {
    let mut unfinished = workers.iter().filter(|state| !state.is_finished()).peekable();
    let is_held = unfinished.peek().is_some() && unfinished.all(|state| *state == State::Held);
    if is_held { State::Held } else { State::Pending }
}

fn state_of_item(reader: &mut PackedReader, item: u64, workers: &[State]) -> Result<State> {
    if let Some(finished) = reader.final_state(item)? {
        return Ok(finished.into());
    }
    let item = reader.describe(item)?;
    let running =
        item.claim.filter(|_| item.is_current).and_then(|claim| state_of_holder(&claim, workers));
    Ok(running.unwrap_or_else(|| waiting_state(workers)))
}

impl Items for PackedItems {
    fn files(&self) -> &JobFiles {
        &self.files
    }

    fn create(&self, batch: &Batch, wait_singly: bool) -> Result<()> {
        let all = Restart { items: self.files.own.clone(), wait_singly, ..Restart::default() };
        self.open_run(1, all, batch).map(drop)
    }

    fn unit(&self, index: u64) -> Unit {
        self.files.dir.worker(index)
    }

    fn unit_in_shell(&self, variable: &str) -> String {
        JobDir::worker_in_shell(variable)
    }

    fn units(&self) -> Result<Selection> {
        Ok((0..self.reader().runs()?.last().map_or(0, |run| run.workers.end)).into())
    }

    fn first_submission(&self, unit: u64) -> Result<Submission> {
        let run = self.reader().run_of_worker(unit)?;
        Ok(Submission::first(&run.batch, unit - run.workers.start, run.time))
    }

    fn unit_of(&self, item: u64) -> Result<Option<u64>> {
        Ok(self.reader().describe(item)?.claim.map(|claim| claim.worker))
    }

    // A listing of a million items must not read the workers' folders a million times.
    fn unit_to_ask_about(&self, item: u64) -> Result<Option<u64>> {
        let has_finished = self.reader().final_state(item)?.is_some();
        if has_finished { Ok(None) } else { self.unit_of(item) }
    }

    fn item_of(&self, _unit: u64) -> Option<u64> {
        None
    }

    fn units_for(&self, _items: Spans) -> Result<Selection> {
        self.units()
    }

    fn unit_to_control(&self, _item: u64, verb: &str) -> Result<u64> {
        let cure = format!("{verb} the array, {}", self.files.id);
        Err(err!("an item of a packed map has no scheduler job of its own to {verb}; {cure}"))
    }

    fn cancel_alone(&self, item: u64) -> Result<Option<u64>> {
        self.reader().cancel(item).map(|()| None)
    }

    fn being_cancelled(&self) -> Result<Vec<u64>> {
        self.reader().being_cancelled()
    }

    fn on_units_ended(&self, units: Range<u64>) -> Result<()> {
        let mut runs = self.reader().runs()?.to_vec();
        runs.retain(|run| run.workers.start < units.end && units.start < run.workers.end);
        runs.iter().try_for_each(|run| self.close_if_over(run))
    }

    fn final_states(&self, items: Spans, visit: VisitState) -> Result<()> {
        let mut reader = self.patient_reader()?;
        each(items).try_for_each(|item| visit(item, reader.final_state(item)))
    }

    fn tally(&self, items: Spans) -> Result<Tally> {
        let (mut reader, mut tally) = (self.patient_reader()?, Tally::default());
        for span in items {
            let mut item = span.start;
            while item < span.end {
                let whole_range = reader.range_tally(item)?.filter(|(_, end)| *end <= span.end);
                if let Some((of_range, end)) = whole_range {
                    tally.merge(of_range);
                    item = end;
                } else {
                    tally.count(reader.final_state(item)?);
                    item += 1;
                }
            }
        }
        Ok(tally)
    }

    fn first_unfinished(&self, spans: Spans) -> Result<Vec<u64>> {
        let mut reader = self.reader();
        let scan = |span: &Range<u64>| {
            let mut item = span.start;
            while item < span.end {
                match reader.range_tally(item)? {
                    Some((tally, end)) if tally.total() == end - item => item = end.min(span.end),
                    _ if reader.final_state(item)?.is_some() => item += 1,
                    _ => break,
                }
            }
            Ok(item)
        };
        spans.iter().map(scan).collect()
    }

    fn first_late(&self, items: Range<u64>) -> Result<u64> {
        Ok(if self.has_late_records(&mut self.reader())? { items.start } else { items.end })
    }

    fn stride_starts(&self) -> Result<Vec<u64>> {
        let starts = |run: &PackedRun| {
            (0..run.ends.len()).filter_map(|range| run.items.get(run.range(range).start)).collect()
        };
        Ok(self.reader().runs()?.first().map_or_else(Vec::new, |run| starts(run)))
    }

    fn outcomes(&self, items: Spans, _rank: u32) -> Vec<ItemOutcome> {
        let (mut reader, mut outcomes, mut bytes) = (self.reader(), Vec::new(), 0);
        reader.is_read_out_of_order |= !items.is_sorted_by_key(|span| span.start);
        for item in each(items).take(PAGE_ITEMS) {
            let Some(outcome) = reader.outcome(item).transpose() else { break };
            bytes += outcome.iter().flatten().map(Vec::len).sum::<usize>();
            outcomes.push(outcome.map(|outcome| outcome.map(Encoded::Bytes)));
            if bytes >= PAGE_BYTES {
                break;
            }
        }
        reader.close_files();
        outcomes
    }

    fn attachment(&self, item: u64, kind: Attachment) -> Result<Option<Vec<u8>>> {
        self.reader().attachment(item, kind)
    }

    fn attempts(&self, item: u64) -> Result<u32> {
        Ok(self.reader().earlier_runs(u32::MAX, item)?.1)
    }

    fn restarts(&self, items: Spans) -> Result<Vec<u32>> {
        let runs = self.reader().runs()?.to_vec();
        let count =
            |item| runs.iter().skip(1).filter(|run| run.items.contains(item)).count() as u32;
        Ok(each(items).map(count).collect())
    }

    fn visit_parent_runs(
        &self,
        items: Spans,
        visit: &mut dyn FnMut(u64, &ParentRuns),
    ) -> Result<()> {
        let mut reader = self.reader();
        each(items).try_for_each(|item| {
            reader
                .claim_if_begun(item)?
                .and_then(|claim| claim.parents.as_ref())
                .inspect(|parents| visit(item, parents));
            Ok(())
        })
    }

    fn ranks(&self, _item: u64) -> Result<u32> {
        Ok(1)
    }

    fn failed_at(&self, item: u64) -> Result<(u32, Option<String>)> {
        Ok((0, self.reader().describe(item)?.claim.map(|claim| claim.node)))
    }

    fn log_parts(&self, item: u64, stream: Stream, rank: u32) -> Result<LogParts> {
        if rank == 0 { self.reader().printed(item, stream) } else { Ok(Vec::new()) }
    }

    fn failed_log(&self, item: u64, errors: Stream) -> Result<Option<LogPart>> {
        self.reader().printed_last(item, errors)
    }

    fn checkpoint_generation(&self, item: u64) -> Result<u32> {
        Ok(PackedReader::generation(self.reader().runs()?, u32::MAX, item))
    }

    fn state(&self, item: u64, unit_states: UnitStates) -> Result<State> {
        if let Some(state) = self.patient_reader()?.final_state(item)? {
            return Ok(state.into());
        }
        // Asking about the workers may end them, and with them the item.
        let workers = unit_states(&self.units()?)?;
        state_of_item(&mut *self.patient_reader()?, item, &workers)
    }

    fn states(&self, items: Spans, unit_states: UnitStates, visit: VisitStates) -> Result<()> {
        let workers = unit_states(&self.units()?)?;
        let (mut reader, waiting) = (self.patient_reader()?, waiting_state(&workers));
        for span in items {
            let mut item = span.start;
            while item < span.end {
                let (end, state) = match reader.range_tally(item)? {
                    Some((tally, end)) if tally.total() == 0 => (end, waiting),
                    Some((tally, end)) if tally.completed == end - item => (end, State::Completed),
                    _ => (item + 1, state_of_item(&mut reader, item, &workers)?),
                };
                visit((end.min(span.end) - item) as usize, state);
                item = end;
            }
        }
        Ok(())
    }

    fn counts(&self, unit_states: UnitStates) -> Result<Counts> {
        let (mut counts, len) = (Counts::default(), self.files.len);
        let all = Vec::from_iter(self.files.own.spans());
        let mut tally = self.tally(&all)?;
        if tally.total() < len {
            let workers = unit_states(&self.units()?)?;
            tally = self.tally(&all)?;
            let (left, holders) =
                (len.saturating_sub(tally.total()) as usize, self.reader().holders()?);
            let started = holders.iter().filter_map(|claim| state_of_holder(claim, &workers));
            started.take(left).for_each(|state| counts.add(state, 1));
            counts.add(waiting_state(&workers), left - counts.total());
        }
        counts.add(State::Completed, tally.completed as usize);
        counts.add(State::Failed, tally.failed as usize);
        counts.add(State::Cancelled, tally.cancelled as usize);
        Ok(counts)
    }

    fn add_to_info(&self, info: &mut Info, item: u64, _unit: Option<&UnitView>) -> Result<()> {
        let mut reader = self.reader();
        let (index, item) = (item, reader.describe(item)?);
        let (earlier_runs, earlier_attempts) = reader.earlier_runs(item.run.number, index)?;
        let has_begun = !matches!(info.state, State::Pending | State::Held | State::Cancelled);
        info.nodes.extend(item.claim.filter(|_| has_begun).map(|claim| claim.node));
        let attempts = (item.failed_attempts.len() + info.nodes.len()) as u32;
        (info.run, info.attempts) = (earlier_runs + 1, earlier_attempts + attempts);
        Ok(())
    }

    fn add_to_array_info(&self, info: &mut Info) -> Result<()> {
        self.reader().highest_run().map(|run| info.run = run)
    }

    fn visit_finished(&self, items: &Selection, visit: VisitFinished) -> Result<()> {
        let runs = self.reader().runs()?.to_vec();
        let first_workers: Vec<UnitView> =
            runs.iter().map(|run| self.read_unit(run.workers.start)).collect::<Result<_>>()?;
        let mut reader = self.patient_reader()?;
        items.iter().try_for_each(|item| {
            let latest = runs.iter().rposition(|run| run.items.position(item).is_some());
            let (state, latest) =
                reader.final_state(item)?.zip(latest).ok_or_else(|| self.files.not_ended(item))?;
            visit(item, state == FinalState::Completed, &first_workers[latest])
        })
    }

    fn restart(&self, restart: Restart, batch: &mut Batch, write: WriteBatch) -> Result<bool> {
        let raced = || err!(Refused, "another restart of this array came first; try again");
        let mut reader = self.reader();
        let last = reader.runs()?.last().cloned().ok_or_else(|| self.files.not_ended(0))?;
        // The items are checked as of that run, so that of two restarts at once only one runs an item.
        for item in restart.items.iter() {
            reader.final_state(item)?.ok_or_else(raced)?;
        }
        drop(reader);
        batch.units = (last.workers.end..last.workers.end + batch.units.len()).into();
        write(batch)?;
        if self.open_run(last.number + 1, restart, batch)? { Ok(true) } else { Err(raced()) }
    }
}
