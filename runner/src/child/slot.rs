//! A worker's slot: runs the items of the ranges that its supervisor claims for it.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Seek, Write},
    sync::mpsc::{self, Receiver, RecvTimeoutError::Timeout},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use sendoff_backend::Settings;
use sendoff_job::{NextStep, RetryBudget, StoredJob};
use sendoff_store::{
    Attachment, Cause, Claim, ClaimWriter, Ending, FailedAttempt, Failure, IoContext, PackedReader,
    PackedRun, PackedRunDir, RangeView, Result, Stream, files, lock,
};

use super::{
    outcome::await_late_signal,
    own_thread::needs_own_thread,
    spare::Spare,
    start::print_to,
    work::{LoadedTask, typed_error},
};
use crate::{Context, Delivery, FromTask};

/// Results reach the disk at least this often.
const SYNC_EVERY: Duration = Duration::from_secs(1);

/// Records an attempt at an item that gave no result, and says whether the item runs again.
pub(crate) fn record_failed_attempt(
    (job, item): (&StoredJob, u64),
    writer: &mut ClaimWriter,
    place: usize,
    earlier: &[FailedAttempt],
    latest: &FailedAttempt,
    settings: &Settings,
) -> Result<bool> {
    // An item may have begun late in its worker's time, so it gets more whether or not it saves.
    let (subject, mut budget) =
        (sendoff_job::RetrySubject::Task { is_resumable: true }, RetryBudget::default());
    earlier.iter().for_each(|earlier| _ = budget.spend(&earlier.into(), subject, settings));
    match budget.spend(&latest.into(), subject, settings) {
        NextStep::Again => writer.failed_attempt(place, latest).map(|()| true),
        NextStep::Finish(failure) => {
            let is_pruned = failure == Some(Failure::Pruned);
            let failure = job.to_record(item, failure.unwrap_or(Failure::Cancelled))?;
            if is_pruned {
                // It is recorded as a cancel, which alone would not count as an attempt.
                writer.failed_attempt(place, &FailedAttempt::Interrupted(Cause::Cancelled))?;
            }
            writer.failure(place, &failure).map(|()| false)
        }
    }
}

pub(super) fn run(
    task: &mut LoadedTask,
    context: &mut Context,
    claimed: &Receiver<(usize, u32, usize)>,
) -> Result<Ending> {
    let job = context.shared.job.clone();
    let mut reader = PackedReader::new(job.dir());
    let (run, runs) = (reader.run_of_worker(context.index)?, reader.runs()?.to_vec());
    let (dir, spare) = (PackedRunDir::of(job.dir(), run.number), Spare::of_slot(&context.shared));
    let (result, unsynced) = (Vec::new(), &Mutex::new(None));
    let mut slot = Slot { task, context, reader, run, runs, dir, spare, result, unsynced };
    std::thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while ended.recv_timeout(SYNC_EVERY) == Err(Timeout) {
                let _ = lock(unsynced).as_ref().map(File::sync_data);
            }
        });
        loop {
            slot.context.shared.tell(&FromTask::Idle);
            let Ok((range, number, ready)) = claimed.recv() else { return Ok(Ending::Completed) };
            if let Some(ending) = slot.run_range(range, number, ready)? {
                return Ok(ending);
            }
        }
    })
}

struct Slot<'a> {
    task: &'a mut LoadedTask,
    context: &'a mut Context,
    reader: PackedReader,
    run: Arc<PackedRun>,
    runs: Vec<Arc<PackedRun>>,
    dir: PackedRunDir,
    spare: Option<Spare>,
    result: Vec<u8>,
    /// The current claim's file, which another thread syncs.
    unsynced: &'a Mutex<Option<File>>,
}

impl Slot<'_> {
    /// Returns an ending if the slot was stopped. The supervisor records what it was stopped in.
    /// The items from the place `ready` on wait for their parents.
    fn run_range(&mut self, range: usize, number: u32, ready: usize) -> Result<Option<Ending>> {
        let shared = self.context.shared.clone();
        let settings = &shared.setup.settings;
        let mut view = RangeView::new(&self.dir, &self.run, range);
        view.refresh(number)?;
        let (path, mut writer) = (self.dir.claim_path(range, number), view.writer()?);
        *lock(self.unsynced) = writer.file.try_clone().ok();

        let open = |stream| files::append(&Claim::log(&path, stream));
        let logs = [open(Stream::Stdout)?, open(Stream::Stderr)?];
        print_to(&logs[0], Some(&logs[settings.error_stream() as usize]))
            .doing("print beside", &path)?;
        let lengths = || {
            let _ = io::stdout().flush();
            logs.each_ref().map(|mut log| log.seek(io::SeekFrom::End(0)).unwrap_or(0))
        };

        let (mut marked, mut cancelled, mut looked) = (lengths(), BTreeSet::new(), None::<Instant>);
        let list_every = self.dir.life_of_a_listing();
        let positions = self.run.range(range).take(ready);
        self.task.expect_up_to(
            positions
                .clone()
                .last()
                .and_then(|last| self.run.items.get(last))
                .map_or(0, |last| last + 1),
        );
        let positions = positions.enumerate();
        for (place, position) in positions.filter(|(place, _)| view.item(*place).is_none()) {
            let item = self.run.items.get(position).unwrap_or(position);
            let mut failed = view.failed_attempts(place).to_vec();
            let (_, earlier) = self.reader.earlier_runs(self.run.number, item)?;
            let mut runs_again = true;
            while runs_again {
                if shared.is_stopping() {
                    return Ok(Some(Ending::Completed));
                }
                if looked.is_none_or(|looked| looked.elapsed() >= list_every) {
                    (looked, cancelled) = (Some(Instant::now()), self.dir.cancelled()?);
                }
                let ending = match cancelled.contains(&item) {
                    true => Ending::Interrupted(Cause::Cancelled),
                    false => self.run_item(item, earlier + failed.len() as u32 + 1),
                };
                if needs_own_thread(&ending) {
                    return Ok(Some(ending));
                }
                let is_first_and_last =
                    failed.is_empty() && earlier == 0 && ending == Ending::Completed;
                let attached = [
                    (Attachment::Metrics, shared.finish_metrics(is_first_and_last)),
                    (Attachment::TypedError, typed_error(self.context)),
                ];
                for (kind, bytes) in attached {
                    bytes.map_or(Ok(()), |bytes| writer.attach(place, kind, &bytes))?;
                }
                if ending == Ending::Interrupted(Cause::Requeued) {
                    // Its parent runs again, so the supervisor has to look anew.
                    return Ok(None);
                }
                if marked != lengths() {
                    marked = lengths();
                    writer.mark(place, marked)?;
                }
                let failed_attempt = match ending {
                    Ending::Completed => writer.value(place, &self.result).err().map(|why| {
                        FailedAttempt::Failed(Failure::Task { chain: vec![why.to_string()] })
                    }),
                    _ if shared.is_stopping() => {
                        return writer.flush().map(|()| Some(Ending::Interrupted(Cause::Yielded)));
                    }
                    Ending::Failed(failure) => Some(FailedAttempt::Failed(failure)),
                    Ending::Interrupted(cause) => Some(FailedAttempt::Interrupted(cause)),
                };
                runs_again = false;
                if let Some(latest) = failed_attempt {
                    runs_again = record_failed_attempt(
                        (&shared.job, item),
                        &mut writer,
                        place,
                        &failed,
                        &latest,
                        settings,
                    )?;
                    failed.push(latest);
                }
                // A write per item is what tells, after a crash, which item it was.
                writer.flush()?;
            }
        }
        Ok(None)
    }

    fn run_item(&mut self, item: u64, attempt: u32) -> Ending {
        let context = &mut *self.context;
        (context.index, context.attempt) = (item, attempt);
        context.generation = PackedReader::generation(&self.runs, self.run.number, item);
        self.result.clear();
        let unit = context.shared.job.spec.shape.is_command().then(|| context.unit());
        if let Some((unit, spare)) = unit.as_ref().zip(self.spare.as_ref()) {
            spare.lend(unit, context.generation);
        }
        let began = Instant::now();
        let ending = self.task.run(context, Delivery::Buffer(&mut self.result));
        // A million commands must not leave a million empty folders.
        if let Some(unit) = unit {
            let _ = fs::remove_file(unit.reported_result(context.attempt, 0));
            if !self.spare.as_ref().is_some_and(|spare| spare.take_back(&unit, context.generation))
            {
                let _ = fs::remove_dir(unit.work_dir(context.generation))
                    .and_then(|()| fs::remove_dir(unit.dir()));
            }
        }
        await_late_signal(context, &ending, began);
        ending
    }
}
