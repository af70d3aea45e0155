//! Warning of a resumable command that is stopped and has saved nothing.

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use sendoff_backend::Signal;
use sendoff_store::{files, notice::log, tail};

use crate::Context;

/// After this, the status says that nothing is saved so far, since SIGKILL would leave no time to.
const FIRST_LOOK: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A folder with more files than this is taken to have changed.
const MAX_FILES: usize = 10_000;

/// Notices a resumable command that is stopped and has saved nothing in its attempt.
pub(super) struct SaveCheck<'a> {
    context: &'a Context,
    dir: PathBuf,
    /// What the folder held at first. It is `None` once that has changed, and where it does not matter.
    before: Option<u64>,
    next_look: Option<Instant>,
    is_written: bool,
    is_batch_script: bool,
}

impl<'a> SaveCheck<'a> {
    pub fn begin(context: &'a Context, dir: PathBuf, is_script: bool) -> Self {
        let is_checked = context.shared.setup.settings.is_resumable() && context.rank() == 0;
        if is_checked && context.attempt > 1 {
            log_earlier_warning(context);
        }
        let before = is_checked.then(|| fingerprint(&dir)).flatten();
        let is_batch_script = is_script && context.shared.setup.is_in_slurm;
        Self { context, dir, before, next_look: None, is_written: false, is_batch_script }
    }

    fn has_saved_nothing(&mut self) -> bool {
        if self.before.is_some() && fingerprint(&self.dir) != self.before {
            self.before = None;
            let _ = files::remove(&self.context.unit().warning());
        }
        self.before.is_some()
    }

    /// To be called often while the command is being stopped.
    pub fn note_stop(&mut self) {
        let now = Instant::now();
        if *self.next_look.get_or_insert(now + FIRST_LOOK) <= now {
            self.next_look = Some(now + LOOK_EVERY);
            if self.has_saved_nothing() && !std::mem::replace(&mut self.is_written, true) {
                self.context.write_warning(&self.message());
            }
        }
    }

    pub fn finish(mut self, was_stopped: bool) {
        if was_stopped && self.has_saved_nothing() {
            self.context.warn(&self.message());
        } else if !was_stopped && self.is_written {
            let _ = files::remove(&self.context.unit().warning());
        }
    }

    fn message(&self) -> String {
        let signal = self.context.shared.setup.settings.signal_to_stop();
        let otherwise = match signal {
            Signal::TERM => {
                "if SIGTERM ends its subprocesses or its pipeline first, catch USR1 and set stop_signal to that"
            }
            _ => "if it does so and ran out of time, have it save sooner or less",
        };
        let for_a_script = match self.is_batch_script {
            true => {
                "; Slurm gives a preemption's grace time only to what a script starts with srun, and to a plain command"
            }
            false => "",
        };
        format!(
            "attempt {} was stopped and saved nothing in $SENDOFF_DIR, so its work is lost unless \
             it saves elsewhere; have it catch SIG{signal} and save there; {otherwise}{for_a_script}",
            self.context.attempt
        )
    }
}

/// An attempt that was killed could not put its warning in the log.
fn log_earlier_warning(context: &Context) {
    let Ok(Some(message)) = files::read(&context.unit().warning()) else { return };
    let message = String::from_utf8_lossy(&message);
    let stream = context.shared.setup.settings.error_stream();
    let parts = context.shared.job.storage.log_parts(context.index, stream, 0).unwrap_or_default();
    let has_it = |(path, part): (PathBuf, _)| {
        tail::last_bytes(&path, part, 1 << 20).is_some_and(|text| text.contains(&*message))
    };
    if !parts.into_iter().any(has_it) {
        log(message);
    }
}

/// A number that changes when a file below `dir` does. It compares no date with any clock.
#[allow(clippy::disallowed_methods, reason = "the command has written these files on this host")]
fn fingerprint(dir: &Path) -> Option<u64> {
    let (mut sum, mut count, mut unvisited) = (0_u64, 0, vec![dir.to_owned()]);
    while let Some(dir) = unvisited.pop() {
        for entry in fs::read_dir(dir).ok()? {
            let (path, found) = entry.and_then(|it| Ok((it.path(), it.metadata()?))).ok()?;
            count += 1;
            if count > MAX_FILES {
                return None;
            } else if found.is_dir() {
                unvisited.push(path);
            } else {
                let mut hasher = DefaultHasher::new();
                (path, found.ino(), found.len(), found.modified().ok()).hash(&mut hasher);
                sum = sum.wrapping_add(hasher.finish());
            }
        }
    }
    Some(sum)
}
