//! A worker's slot: runs the items of the ranges that its supervisor claims for it.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, Seek, Write},
    sync::{
        Arc, Mutex,
        mpsc::{self, Receiver, RecvTimeoutError::Timeout},
    },
    time::{Duration, Instant},
};

use sendoff_backend::Settings;
use sendoff_job::{NextStep, RetryBudget};
use sendoff_store::{
    Cause, Failure, Result,
    error::Doing,
    files,
    journal::Ending,
    lock,
    packed::{Claim, ClaimWriter, FailedAttempt, PackedReader, PackedRun, PackedRunDir, RangeView},
    unit::Stream,
};

use super::{print_to, wire::Note, work::Work};
use crate::{Context, task::Delivery, wait_for};

/// Results reach the disk at least this often.
const SYNC_EVERY: Duration = Duration::from_secs(1);
/// Quick items share one look at the bans.
const BANS_EVERY: Duration = Duration::from_millis(1);
/// A scheduler signals a job's processes one by one, so an item's subprocess may die first.
const SIGNAL_LAG: Duration = Duration::from_millis(200);

/// Records an attempt at an item that gave no result, and says whether the item runs again.
pub(crate) fn settle(
    writer: &mut ClaimWriter,
    place: usize,
    (earlier, failed_attempt): (&[FailedAttempt], FailedAttempt),
    settings: &Settings,
) -> Result<bool> {
    // An item may have begun late in its worker's time, so it gets more whether or not it saves.
    let (subject, mut budget) =
        (sendoff_job::RetrySubject::Task { is_resumable: true }, RetryBudget::default());
    earlier.iter().for_each(|earlier| _ = budget.spend(&earlier.into(), subject, settings));
    match budget.spend(&Ending::from(&failed_attempt), subject, settings) {
        NextStep::Again => writer.failed_attempt(place, &failed_attempt).map(|()| true),
        NextStep::Finish(failure) => {
            writer.failure(place, &failure.unwrap_or(Failure::Cancelled)).map(|()| false)
        }
    }
}

pub(super) fn run(
    work: &mut Work,
    context: &mut Context,
    claimed: &Receiver<(usize, u32)>,
) -> Result<Ending> {
    let job = context.shared.job.clone();
    let pass = PackedReader::new(job.dir()).run_of_worker(context.index)?;
    let passes = PackedReader::new(job.dir()).runs()?.to_vec();
    let mut slot = Slot {
        work,
        context,
        dir: PackedRunDir::of(job.dir(), pass.number),
        pass,
        passes,
        result: Vec::new(),
    };
    let unsynced = &Mutex::new(None::<File>);
    std::thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while ended.recv_timeout(SYNC_EVERY) == Err(Timeout) {
                let _ = lock(unsynced).as_ref().map(File::sync_data);
            }
        });
        slot.context.shared.tell(&Note::Idle);
        for (range, take) in claimed {
            if let Some(ending) = slot.run_range(range, take, unsynced)? {
                return Ok(ending);
            }
            slot.context.shared.tell(&Note::Idle);
        }
        Ok(Ending::Completed)
    })
}

struct Slot<'a> {
    work: &'a mut Work,
    context: &'a mut Context,
    pass: Arc<PackedRun>,
    passes: Vec<Arc<PackedRun>>,
    dir: PackedRunDir,
    result: Vec<u8>,
}

impl Slot<'_> {
    /// Returns an ending if the slot was stopped. The supervisor records what it was stopped in.
    fn run_range(
        &mut self,
        range: usize,
        take: u32,
        unsynced: &Mutex<Option<File>>,
    ) -> Result<Option<Ending>> {
        let shared = self.context.shared.clone();
        let mut view = RangeView::new(&self.dir, &self.pass, range);
        view.refresh(take)?;
        let (path, mut writer) = (self.dir.claim_path(range, take), view.writer()?);
        *lock(unsynced) = writer.file.try_clone().ok();

        let open = |stream| files::append(&Claim::log(&path, stream));
        let logs = [open(Stream::Stdout)?, open(Stream::Stderr)?];
        let is_merged = shared.settings.merge_stderr == Some(true);
        print_to(&logs[0], Some(&logs[usize::from(!is_merged)])).doing("print beside", &path)?;
        let lengths = || {
            let _ = io::stdout().flush();
            logs.each_ref().map(|mut log| log.seek(io::SeekFrom::End(0)).unwrap_or(0))
        };

        let (mut marked, mut banned, mut looked) = (lengths(), BTreeSet::new(), None::<Instant>);
        for (place, position) in
            self.pass.range(range).enumerate().filter(|(place, _)| view.item(*place).is_none())
        {
            let item = self.pass.items.get(position).unwrap_or(position);
            let mut failed_attempts = view.failed_attempts(place).to_vec();
            let mut runs_again = true;
            while runs_again {
                if shared.is_stopping() {
                    return Ok(Some(Ending::Completed));
                }
                if looked.is_none_or(|looked| looked.elapsed() >= BANS_EVERY) {
                    (banned, looked) = (self.dir.cancelled()?, Some(Instant::now()));
                }
                let ending = match banned.contains(&item) {
                    true => Ending::Interrupted(Cause::Cancelled),
                    false => self.run_item(item, failed_attempts.len()),
                };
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
                runs_again = match failed_attempt {
                    Some(failed_attempt) => {
                        let again = settle(
                            &mut writer,
                            place,
                            (&failed_attempts, failed_attempt.clone()),
                            &shared.settings,
                        )?;
                        failed_attempts.push(failed_attempt);
                        again
                    }
                    None => false,
                };
                // A write per item is what tells, after a crash, which item it was.
                writer.flush()?;
            }
        }
        Ok(None)
    }

    fn run_item(&mut self, item: u64, failed_attempts: usize) -> Ending {
        let context = &mut *self.context;
        (context.index, context.attempt) = (item, failed_attempts as u32 + 1);
        context.generation = PackedReader::generation(&self.passes, self.pass.number, item);
        self.result.clear();
        let ending = self.work.run(context, Delivery::Buffer(&mut self.result));
        if matches!(&ending, Ending::Failed(failure) if smells_of_a_signal(failure)) {
            wait_for(SIGNAL_LAG, || context.interrupted());
        }
        ending
    }
}

/// Only such failures wait to see whether a stop follows; a million others could not afford to.
fn smells_of_a_signal(failure: &Failure) -> bool {
    let words =
        ["signal", "SIGTERM", "exit status", "ExitStatus", "143", "Broken pipe", "BrokenPipe"];
    let mentions = |text: &String| words.iter().any(|word| text.contains(word));
    match failure {
        Failure::Signal { .. } | Failure::Exit { code: 128.. } => true,
        Failure::Task { chain } => chain.iter().any(mentions),
        Failure::Panic { message, .. } => mentions(message),
        _ => false,
    }
}
