//! Printing the logs of a job or an array, from where the last look left off.

use std::{
    collections::HashMap,
    io,
    time::{Duration, Instant},
};

use sendoff::{Handle, Job, JobId, Stream, Value};
use serde::Serialize;

use crate::{exit::Result, output, verbs::ls};

const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
/// A line is printed in parts beyond this, so that a log without newlines does not fill memory.
const MAX_LINE_BYTES: usize = 1 << 20;

/// Which logs to print, and how.
pub struct Tails {
    pub ranks: Vec<u32>,
    /// With `None`, each stream goes to ours of the same name.
    pub stream: Option<Stream>,
    pub json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
struct Source {
    job: JobId,
    rank: u32,
    stream: Stream,
}

#[derive(Default)]
struct Place {
    offset: u64,
    /// The start of a line whose end has not been written.
    begun: Vec<u8>,
}

#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    source: Source,
    line: &'a str,
}

impl Tails {
    /// Prints what has been written, and with `follow` all the rest until the job has finished.
    pub fn print(&self, whole: &Handle, follow: bool) -> Result<()> {
        let (mut places, mut pause) = (HashMap::new(), Duration::ZERO);
        let mut items: Box<dyn Iterator<Item = Handle>> = ls::items(whole);
        let is_array = matches!(whole, Handle::Array(_));
        loop {
            // The end is seen before the logs are read, so that their last lines are not missed.
            let is_over = !follow || whole.wait_timeout(pause)?.is_some();
            let (began, mut unfinished) = (Instant::now(), Vec::new());
            for item in items {
                let Handle::Job(job) = &item else { continue };
                let is_last = is_over || is_array && job.state()?.is_finished();
                for source in self.sources(job.id()) {
                    let mut place = places.remove(&source).unwrap_or_default();
                    self.catch_up(job, source, &mut place, self.label(source, is_array), is_last)?;
                    places.extend((!is_last && place.offset > 0).then_some((source, place)));
                }
                unfinished.extend((!is_last).then_some(item));
            }
            if is_over {
                return Ok(());
            }
            output::check_reader()?;
            (items, pause) =
                (Box::new(unfinished.into_iter()), SHORTEST_PAUSE.max(began.elapsed()));
        }
    }

    fn sources(&self, job: JobId) -> impl Iterator<Item = Source> {
        let streams = [Stream::Stdout, Stream::Stderr].into_iter();
        let streams = streams.filter(|stream| self.stream.is_none_or(|only| only == *stream));
        self.ranks
            .iter()
            .flat_map(move |&rank| streams.clone().map(move |stream| Source { job, rank, stream }))
    }

    /// What tells this log's lines from others. Without a label, a log is passed on byte for byte.
    fn label(&self, source: Source, is_array: bool) -> Option<String> {
        match (source.job.index().filter(|_| is_array), self.ranks.len() > 1) {
            (Some(index), true) => Some(format!("[{index}, rank {}] ", source.rank)),
            (Some(index), false) => Some(format!("[{index}] ")),
            (None, true) => Some(format!("[rank {}] ", source.rank)),
            (None, false) => self.json.then(String::new),
        }
    }

    fn catch_up(
        &self,
        job: &Job<Value>,
        source: Source,
        place: &mut Place,
        label: Option<String>,
        is_last: bool,
    ) -> Result<()> {
        loop {
            let mut bytes = job.read_log(source.stream, source.rank, place.offset)?;
            let is_at_end = bytes.is_empty();
            place.offset += bytes.len() as u64;
            if let Some(label) = &label {
                place.begun.append(&mut bytes);
                let ready = match place.begun.iter().rposition(|byte| *byte == b'\n') {
                    Some(last) => last + 1,
                    None if is_at_end && is_last || place.begun.len() > MAX_LINE_BYTES => {
                        place.begun.len()
                    }
                    None => 0,
                };
                bytes = self.lines(source, label, place.begun.drain(..ready).as_slice())?;
            }
            match source.stream {
                _ if bytes.is_empty() => {}
                Stream::Stderr if self.stream.is_none() && !self.json => {
                    output::write(io::stderr(), &bytes)?
                }
                _ => output::bytes(&bytes)?,
            }
            if is_at_end {
                return Ok(());
            }
        }
    }

    fn lines(&self, source: Source, label: &str, bytes: &[u8]) -> Result<Vec<u8>> {
        let mut shown = Vec::new();
        for line in bytes.split_inclusive(|byte| *byte == b'\n') {
            let line = line.strip_suffix(b"\n").unwrap_or(line);
            match self.json {
                true => shown.extend(
                    output::to_json(&Line { source, line: &String::from_utf8_lossy(line) })?
                        .bytes(),
                ),
                false => shown.extend(label.as_bytes().iter().chain(line)),
            }
            shown.push(b'\n');
        }
        Ok(shown)
    }
}
