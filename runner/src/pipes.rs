//! Pipes between a program and its logs. A program that opens `/dev/stderr` by name would empty a
//! file that stood behind it, and srun gives it pipes too.

use std::{
    borrow::Cow,
    fs::File,
    io::{self, PipeReader, PipeWriter, Read, Write},
    os::fd::AsFd,
    process::Command,
    thread::{self, JoinHandle},
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// A pipe holds at most 1 MiB, so after the end more than this comes from a process that lives on.
const LAST_READS: u32 = 32;

type Copying = Box<dyn FnOnce() -> io::Result<()> + Send>;

/// Copies what a program prints, until it is dropped.
pub(crate) struct Pipes {
    end: Option<PipeWriter>,
    unstarted: Option<Copying>,
    thread: Option<JoinHandle<io::Result<()>>>,
}

struct Stream {
    pipe: PipeReader,
    files: Vec<File>,
    is_within_a_line: bool,
}

impl Stream {
    fn labelled<'a>(&mut self, bytes: &'a [u8], label: &str) -> Cow<'a, [u8]> {
        if label.is_empty() {
            return bytes.into();
        }
        let mut labelled = Vec::new();
        for line in bytes.split_inclusive(|byte| *byte == b'\n') {
            labelled.extend(label.bytes().filter(|_| !self.is_within_a_line));
            labelled.extend(line);
            self.is_within_a_line = !line.ends_with(b"\n");
        }
        labelled.into()
    }
}

impl Pipes {
    /// Gives `command` pipes as its streams. Without files for `errors`, both streams are one.
    /// Each line gets `label` before it, and `overhear` is shown all that passes.
    pub fn connect(
        command: &mut Command,
        output: Vec<File>,
        errors: Vec<File>,
        label: String,
        overhear: impl FnMut(&[u8]) + Send + 'static,
    ) -> io::Result<Self> {
        let (from_output, to_output) = io::pipe()?;
        let mut streams =
            vec![Stream { pipe: from_output, files: output, is_within_a_line: false }];
        if errors.is_empty() {
            command.stderr(to_output.try_clone()?);
        } else {
            let (from_errors, to_errors) = io::pipe()?;
            command.stderr(to_errors);
            streams.push(Stream { pipe: from_errors, files: errors, is_within_a_line: false });
        }
        command.stdout(to_output);
        let (ended, end) = io::pipe()?;
        let copying = Box::new(move || copy(streams, ended, &label, overhear));
        Ok(Self { end: Some(end), unstarted: Some(copying), thread: None })
    }

    /// Begins to copy, in a thread. A program that has already ended needs none.
    pub fn start(&mut self) -> io::Result<()> {
        if let Some(copying) = self.unstarted.take() {
            self.thread = Some(thread::Builder::new().name("sendoff-logs".into()).spawn(copying)?);
        }
        Ok(())
    }

    /// Copies what has been printed so far, and gives the first error of writing it.
    pub fn finish(&mut self) -> io::Result<()> {
        self.end = None;
        self.unstarted.take().map_or(Ok(()), |copying| copying())?;
        self.thread.take().and_then(|thread| thread.join().ok()).unwrap_or(Ok(()))
    }
}

impl Drop for Pipes {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}

/// It reads on after an error, so that a full disk does not stop the program.
fn copy(
    mut streams: Vec<Stream>,
    ended: PipeReader,
    label: &str,
    mut overhear: impl FnMut(&[u8]),
) -> io::Result<()> {
    let (mut buffer, mut written, mut last_reads) = ([0; 64 << 10], Ok(()), LAST_READS);
    while last_reads > 0 && !streams.is_empty() {
        let pipes = streams.iter().map(|stream| &stream.pipe).chain([&ended]);
        let mut watched =
            Vec::from_iter(pipes.map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN)));
        if poll(&mut watched, PollTimeout::NONE).is_err() {
            continue;
        }
        let mut are_ready = Vec::from_iter(watched.iter().map(|pipe| pipe.any() == Some(true)));
        if are_ready.pop() == Some(true) {
            // What was printed just before the end may have come after its pipe was looked at.
            let is_drained = last_reads < LAST_READS && !are_ready.contains(&true);
            last_reads = if is_drained { 0 } else { last_reads - 1 };
        }
        let mut are_ready = are_ready.into_iter();
        streams.retain_mut(|stream| {
            let Some(true) = are_ready.next() else { return true };
            let Ok(length @ 1..) = stream.pipe.read(&mut buffer) else { return false };
            overhear(&buffer[..length]);
            let bytes = stream.labelled(&buffer[..length], label);
            for file in &mut stream.files {
                let result = file.write_all(&bytes);
                if written.is_ok() {
                    written = result;
                }
            }
            true
        });
    }
    written
}
