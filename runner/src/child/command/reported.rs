//! Taking in the lines that a command appends to `$SENDOFF_METRICS`.
//!
//! A command may open that file for every line. Where that would be a call of a file server, the file
//! is in this process's memory instead.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read, Seek, SeekFrom},
    os::fd::AsRawFd,
    path::PathBuf,
    time::{Duration, Instant},
};

use nix::fcntl::{FallocateFlags, fallocate};
// nix would call glibc's, which 2.17 lacks.
use rustix::fs::{MemfdFlags, memfd_create};
use sendoff_job::variables;
use sendoff_store::{
    files, json,
    metrics::{self, MAX_RECORD_BYTES},
};

use crate::Context;

const EVERY: Duration = Duration::from_millis(500);
const ON_A_SERVER_EVERY: Duration = Duration::from_secs(30);
/// How much of a faulty line a warning shows.
const SHOWN_CHARACTERS: usize = 60;

pub(super) struct ReportedMetrics<'a> {
    context: &'a Context,
    pub path: PathBuf,
    in_memory: Option<File>,
    /// Where the next line begins.
    offset: u64,
    last_look: Instant,
    has_warned: bool,
}

impl<'a> ReportedMetrics<'a> {
    pub fn new(context: &'a Context) -> Self {
        let (job, settings) = (&context.shared.job, &context.shared.setup.settings);
        // A container, or a step on another node, cannot open this process's files.
        let is_near = settings.launcher.is_none() && !settings.is_stepless();
        let in_memory = (job.folder.is_shared() && is_near && context.rank() == 0)
            .then(|| memfd_create("sendoff-metrics", MemfdFlags::CLOEXEC).ok().map(File::from))
            .flatten();
        let path = match (&in_memory, context.rank()) {
            (Some(file), _) => {
                format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into()
            }
            (None, 0) => context.unit().reported_metrics(context.attempt),
            (None, _) => "/dev/null".into(),
        };
        Self { context, path, in_memory, offset: 0, last_look: Instant::now(), has_warned: false }
    }

    pub fn take_in_if_due(&mut self, is_stopping: bool) {
        let is_costly = self.in_memory.is_none() && self.context.shared.job.folder.is_shared();
        if self.last_look.elapsed()
            >= if is_costly && !is_stopping { ON_A_SERVER_EVERY } else { EVERY }
        {
            self.take_in(false);
        }
    }

    /// Takes in the rest, once the command has ended.
    pub fn finish(mut self) {
        if self.take_in(true) && self.in_memory.is_none() {
            let _ = files::remove(&self.path);
        }
    }

    /// Says whether there is a file. Until the end, a line without its line break may still grow.
    fn take_in(&mut self, is_the_end: bool) -> bool {
        self.last_look = Instant::now();
        let file = match &self.in_memory {
            _ if self.context.rank() > 0 => None,
            Some(file) => file.try_clone().ok(),
            None => files::open(&self.path).ok().flatten(),
        };
        let Some((length, mut file)) = file.and_then(|it| Some((it.metadata().ok()?.len(), it)))
        else {
            return false;
        };
        if length < self.offset {
            // The command has opened it without appending.
            self.offset = 0;
            self.warn("the command has emptied that file");
        }
        let _ = file.seek(SeekFrom::Start(self.offset));
        let (mut lines, mut line) = (BufReader::new(file.take(length - self.offset)), Vec::new());
        while let Ok(read @ 1..) =
            lines.by_ref().take(MAX_RECORD_BYTES as u64).read_until(b'\n', &mut line)
            && (line.ends_with(b"\n") || is_the_end || read == MAX_RECORD_BYTES)
        {
            self.offset += read as u64;
            self.add(line.trim_ascii());
            line.clear();
        }
        if let Some((file, read)) = self.in_memory.as_ref().zip(self.offset.try_into().ok()) {
            let _ = fallocate(
                file,
                FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE,
                0,
                read,
            );
        }
        true
    }

    fn add(&mut self, line: &[u8]) {
        let fault = match json::parse(line).ok().as_ref().and_then(metrics::from_value) {
            _ if line.is_empty() => None,
            Some((record, others)) => match self.context.add_metrics(&record) {
                Ok(()) => others.first().map(|name| format!("{name:?} is not a number")),
                Err(error) => Some(error.to_string()),
            },
            None => {
                let start =
                    String::from_iter(String::from_utf8_lossy(line).chars().take(SHOWN_CHARACTERS));
                Some(format!("the line {start:?} is no JSON object"))
            }
        };
        fault.inspect(|fault| self.warn(fault));
    }

    fn warn(&mut self, fault: &str) {
        if !std::mem::replace(&mut self.has_warned, true) {
            let (name, cure) =
                (variables::METRICS, r#"append lines such as {"step": 1, "loss": 0.5}"#);
            self.context.warn(&format!(
                "a part of ${name} is left out, since {fault}; {cure}; this is said once"
            ));
        }
    }
}
