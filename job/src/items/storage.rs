//! What both ways of keeping items can answer.

use std::{ops::Range, path::PathBuf};

use jiff::Timestamp;
use sendoff_store::{
    Attachment, Error, Failure, FinalState, Folder, JobDir, JobId, LateFiles, ParentRuns, Result,
    Sealed, Selection, Stream, Submission, Tally, Unit, err,
};

use crate::{Batch, Counts, Info, JobSpec, State, UnitView};

/// A result that has passed its checksum.
pub enum Encoded {
    File(Box<Sealed>),
    Bytes(Vec<u8>),
}

/// An item's result or its failure. The outer error means that its files cannot be read.
pub type ItemOutcome = Result<Result<Encoded, Failure>>;

/// A file, and a span of its bytes.
pub type LogPart = (PathBuf, Range<u64>);

/// The parts of files that make up an item's log, in order.
pub type LogParts = Vec<LogPart>;

/// Visits an item with its final state, which is `None` until it has finished.
pub type VisitState<'a> = &'a mut dyn FnMut(u64, Result<Option<FinalState>>) -> Result<()>;

/// Visits an item with whether it completed, and with the unit whose settings it ran under.
pub type VisitFinished<'a> = &'a mut dyn FnMut(u64, bool, &UnitView) -> Result<()>;

/// Visits how many items in a row, within one span, have a state.
pub type VisitStates<'a> = &'a mut dyn FnMut(usize, State);

/// Items, as spans in any order. What is visited or returned for them is in that order.
pub type Spans<'a> = &'a [Range<u64>];

/// Writes a batch's description.
pub type WriteBatch<'a> = &'a dyn Fn(&Batch) -> Result<()>;

/// Gives the present state of each of these units.
pub type UnitStates<'a> = &'a dyn Fn(&Selection) -> Result<Vec<State>>;

/// Finished items that are to run again as one batch.
#[derive(Default)]
pub struct Restart {
    pub items: Selection,
    /// Those that had completed, and so start without their checkpoints.
    pub fresh: Selection,
    /// True if each waits for a parent of its own.
    pub wait_singly: bool,
    /// The units that the items were found to have finished in.
    pub units: Vec<UnitView>,
}

/// Where a job is, the parts of its description that never change, and which files were absent.
pub struct JobFiles {
    pub folder: Folder,
    pub dir: JobDir,
    pub id: JobId,
    pub len: u64,
    /// The items that the job computes itself. It is asked about no others.
    pub own: Selection,
    pub is_array: bool,
    pub submitted: Timestamp,
    pub late: LateFiles,
}

impl JobFiles {
    pub fn new(folder: &Folder, spec: &JobSpec) -> Self {
        let (&JobSpec { id, len, submitted, .. }, dir) = (spec, folder.job_dir(spec.id));
        let (late, is_array) = (LateFiles::of(&dir), spec.shape.is_array());
        let (folder, own) = (folder.clone(), spec.own_items());
        Self { folder, dir: JobDir::at(&dir), id, len, own, is_array, submitted, late }
    }

    /// Fails if the job has been removed, since its items would otherwise seem to wait for ever.
    pub fn check_exists(&self) -> Result<()> {
        if self.folder.has_job(self.id)? { Ok(()) } else { Err(self.folder.no_such_job(self.id)) }
    }

    pub fn not_ended(&self, item: u64) -> Error {
        let id = if self.is_array { self.id.item(item) } else { self.id };
        err!(Refused, "job {id} has not ended; wait for it, or cancel it first")
    }
}

/// A job's items, and the units that run them. It reads and writes the folder, and asks no scheduler.
pub trait Items: Send + Sync {
    fn files(&self) -> &JobFiles;

    /// Writes what a new job needs before it becomes visible. With `wait_singly`, each item waits for a parent.
    fn create(&self, _batch: &Batch, _wait_singly: bool) -> Result<()> {
        Ok(())
    }

    fn unit(&self, index: u64) -> Unit;

    /// [`unit`](Self::unit) in an array's script: relative to the job's folder, with the index in `variable`.
    fn unit_in_shell(&self, variable: &str) -> String;

    fn units(&self) -> Result<Selection>;

    /// A unit's submission number 0, which has no file of its own.
    fn first_submission(&self, unit: u64) -> Result<Submission>;

    fn read_unit(&self, index: u64) -> Result<UnitView> {
        let unit = self.unit(index);
        let listing = unit.list()?;
        if listing.is_empty() {
            self.files().check_exists()?;
        }
        let submission_number = listing.last::<Submission>();
        let submission = match submission_number {
            0 => self.first_submission(index)?,
            number => unit.read(number)?,
        };
        Ok(UnitView { index, unit, listing, submission, submission_number })
    }

    /// The unit that runs or ran an item, if that has been decided.
    fn unit_of(&self, item: u64) -> Result<Option<u64>>;

    /// Like [`unit_of`](Self::unit_of), but it may leave out an item that has finished.
    fn unit_to_ask_about(&self, item: u64) -> Result<Option<u64>> {
        self.unit_of(item)
    }

    /// The item that a unit runs, if it runs only one.
    fn item_of(&self, unit: u64) -> Option<u64>;

    /// The units that may run any of these items.
    fn units_for(&self, items: Spans) -> Result<Selection>;

    /// The unit that a control of this item alone applies to. `verb` names the control in a refusal.
    fn unit_to_control(&self, item: u64, verb: &str) -> Result<u64>;

    /// Records that one item of an array is cancelled, and gives the unit that must be stopped for it.
    fn cancel_alone(&self, item: u64) -> Result<Option<u64>>;

    /// The unfinished items that have been cancelled without a stop marker in a unit.
    fn being_cancelled(&self) -> Result<Vec<u64>> {
        Ok(Vec::new())
    }

    /// Called when some of these units have got their outcomes, which may decide those of items.
    fn on_units_ended(&self, _units: Range<u64>) -> Result<()> {
        Ok(())
    }

    fn final_states(&self, items: Spans, visit: VisitState) -> Result<()>;

    fn tally(&self, items: Spans) -> Result<Tally>;

    /// For each span, its first item without an outcome, or its end. It never sleeps.
    fn first_unfinished(&self, spans: Spans) -> Result<Vec<u64>>;

    /// The first of these finished items whose result may yet appear on a network file system, or
    /// their end. It never sleeps.
    fn first_late(&self, items: Range<u64>) -> Result<u64>;

    /// The first items of the spans within which items tend to finish in order.
    fn stride_starts(&self) -> Result<Vec<u64>>;

    /// The outcomes of some of the first items, up to one that has none, as `rank` has them.
    fn outcomes(&self, items: Spans, rank: u32) -> Vec<ItemOutcome>;

    /// What a finished item has left beside its outcome.
    fn attachment(&self, item: u64, kind: Attachment) -> Result<Option<Vec<u8>>>;

    /// How often an item has been started, in all runs.
    fn attempts(&self, item: u64) -> Result<u32>;

    /// How often each of these items has been restarted.
    fn restarts(&self, items: Spans) -> Result<Vec<u32>>;

    /// For each of these items that has begun its latest run, what it found of its parents then.
    fn visit_parent_runs(
        &self,
        items: Spans,
        visit: &mut dyn FnMut(u64, &ParentRuns),
    ) -> Result<()>;

    /// How many ranks a completed item has results from.
    fn ranks(&self, item: u64) -> Result<u32>;

    /// The rank and the node that a failed item's failure came from.
    fn failed_at(&self, item: u64) -> Result<(u32, Option<String>)>;

    fn log_parts(&self, item: u64, stream: Stream, rank: u32) -> Result<LogParts>;

    /// What a failed item's failed rank wrote to `errors`, its stream of errors, in the attempt that
    /// failed. It is `None` where that cannot be told from what earlier attempts wrote.
    fn failed_log(&self, item: u64, errors: Stream) -> Result<Option<LogPart>>;

    /// The number of the checkpoints and of the work folder that an item uses now.
    fn checkpoint_generation(&self, item: u64) -> Result<u32>;

    fn state(&self, item: u64, unit_states: UnitStates) -> Result<State>;

    fn states(&self, items: Spans, unit_states: UnitStates, visit: VisitStates) -> Result<()>;

    /// Of a job that computes all of its items.
    fn counts(&self, unit_states: UnitStates) -> Result<Counts> {
        let mut counts = Counts::default();
        let all = Vec::from_iter(self.files().own.spans());
        self.states(&all, unit_states, &mut |items, state| counts.add(state, items))
            .map(|()| counts)
    }

    /// Fills in an item's run, attempts, nodes, times and usage. `unit` is the one that runs it.
    fn add_to_info(&self, info: &mut Info, item: u64, unit: Option<&UnitView>) -> Result<()>;

    /// Fills in what the units do not say of the whole array.
    fn add_to_array_info(&self, _info: &mut Info) -> Result<()> {
        Ok(())
    }

    /// Fails at an item that has not finished.
    fn visit_finished(&self, items: &Selection, visit: VisitFinished) -> Result<()>;

    /// Opens a new run of the items under `batch`, and says whether any item was still there to take.
    /// It gives the batch its final units and calls `write` before anything refers to it.
    fn restart(&self, restart: Restart, batch: &mut Batch, write: WriteBatch) -> Result<bool>;
}

pub fn each(spans: Spans<'_>) -> impl Iterator<Item = u64> {
    spans.iter().cloned().flatten()
}

/// One item, as [`Spans`].
pub fn only(item: u64) -> [Range<u64>; 1] {
    std::array::from_fn(|_| item..item + 1)
}
