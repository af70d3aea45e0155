//! Printing the logs of a job or an array, and following them as they grow.

use std::{
    collections::HashMap,
    io,
    time::{Duration, Instant},
};

use sendoff::{Handle, Job, JobId, State, Stream, Value};
use serde::Serialize;

use crate::{
    Result,
    bars::Bars,
    listing,
    log_lines::LogLines,
    output::{self, one_line},
    rounds::Rounds,
};

const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
/// The job's own bar costs more to read than its logs, so it is drawn less often.
const JOB_BAR_PAUSE: Duration = Duration::from_secs(1);
/// Without a terminal, a log's bar is printed at most this often.
const PRINTED_BAR_PAUSE: Duration = Duration::from_secs(5);

const TAIL_STEP_BYTES: u64 = 1 << 20;

/// Which logs to print, and how.
pub struct LogPrinter {
    pub ranks: Vec<u32>,
    /// With `None`, the job's stdout goes to this program's stdout, and its stderr to stderr.
    pub stream: Option<Stream>,
    pub json: bool,
    /// How many of the lines that each log has at first are printed.
    pub tail: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
struct LogId {
    job: JobId,
    rank: u32,
    stream: Stream,
}

#[derive(Default)]
struct LogPosition {
    offset: u64,
    lines: LogLines,
    /// The state of the log's bar that was printed last, and when.
    printed_bar: Option<(String, Instant)>,
}

impl LogPosition {
    /// The state of the log's bar, if it has changed and is due to be printed.
    fn bar_to_print(&mut self, now: Instant) -> Option<String> {
        let bar = self.lines.bar()?;
        let is_due =
            |(last, then): &(String, Instant)| *last != bar && now >= *then + PRINTED_BAR_PAUSE;
        self.printed_bar.as_ref().is_none_or(is_due).then(|| {
            self.printed_bar = Some((bar.clone(), now));
            bar
        })
    }
}

#[derive(Serialize)]
struct LogLine<'a> {
    #[serde(flatten)]
    source: LogId,
    line: &'a str,
    /// True for the state of a bar, whose whole line follows once it has ended.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    unfinished: bool,
}

impl LogPrinter {
    /// Prints what has been written, and with `follow` all the rest until the job has finished.
    pub fn print(&self, whole: &Handle, follow: bool) -> Result<()> {
        let (mut positions, mut rounds) = (HashMap::new(), Rounds::new(whole, follow));
        let (is_array, mut last_states) = (matches!(whole, Handle::Array(_)), Vec::<State>::new());
        // A lone log draws its own bars, since it is passed on as it is.
        let shows_bars = follow && (is_array || self.ranks.len() > 1);
        let is_live = shows_bars && !self.json && console::Term::stdout().is_term();
        let (mut terminal, mut next_job_bar) = (Bars::new().filter(|_| is_live), Instant::now());
        // Following a job does not shorten the logs of the items that start later.
        let mut tail = self.tail;
        loop {
            // An end is seen before the logs are read, so that their last lines are not missed.
            let is_over = rounds.next_is_last(|cost| cost.max(SHORTEST_PAUSE))?;
            let mut states = match whole {
                Handle::Array(array) if !is_over => array.states()?,
                _ => Vec::new(),
            };
            rounds.pace.round(|| {
                let mut bars = Vec::new();
                for (index, item) in listing::items(whole).enumerate() {
                    let (last, now) = (last_states.get(index).copied(), states.get_mut(index));
                    if let Some(finished) = last.filter(|last| last.is_finished()) {
                        // An item that is restarted is not printed all over again.
                        now.into_iter().for_each(|now| *now = finished);
                        continue;
                    }
                    let (Handle::Job(job), now) = (&item, now.copied()) else { continue };
                    if now == last && matches!(now, Some(State::Pending | State::Held)) {
                        continue;
                    }
                    let is_last = is_over || now.is_some_and(State::is_finished);
                    for source in self.sources(job.id()) {
                        let mut position: LogPosition =
                            positions.remove(&source).unwrap_or_default();
                        if let Some(lines) = tail {
                            position.offset = start_of_last_lines(job, source, lines)?;
                        }
                        let label = self.label(source, is_array);
                        self.print_new(job, source, &mut position, label.as_deref(), is_last)?;
                        let is_kept = !is_last && position.offset > 0;
                        match label.filter(|_| shows_bars && is_kept) {
                            Some(label) if terminal.is_some() => {
                                bars.extend(
                                    position.lines.bar().map(|bar| live_line(&label, &bar)),
                                );
                            }
                            Some(label) => self.print_bar(source, &label, &mut position)?,
                            None => {}
                        }
                        positions.extend(is_kept.then_some((source, position)));
                    }
                }
                if let Some(terminal) = terminal.as_mut().filter(|_| !is_over) {
                    if Instant::now() >= next_job_bar {
                        terminal.draw(std::slice::from_ref(whole), 1);
                        next_job_bar = Instant::now() + JOB_BAR_PAUSE;
                    }
                    terminal.draw_from_logs(bars);
                }
                Result::<()>::Ok(())
            })?;
            if is_over {
                return Ok(());
            }
            (last_states, tail) = (states, None);
        }
    }

    fn sources(&self, job: JobId) -> impl Iterator<Item = LogId> {
        let streams = [Stream::Stdout, Stream::Stderr].into_iter();
        let streams = streams.filter(|stream| self.stream.is_none_or(|only| only == *stream));
        let of_rank = move |&rank| streams.clone().map(move |stream| LogId { job, rank, stream });
        self.ranks.iter().flat_map(of_rank)
    }

    /// What tells this log's lines from others. Without a label, a log is passed on byte for byte.
    fn label(&self, source: LogId, is_array: bool) -> Option<String> {
        match (source.job.index().filter(|_| is_array), self.ranks.len() > 1) {
            (Some(index), true) => Some(format!("[{index}, rank {}] ", source.rank)),
            (Some(index), false) => Some(format!("[{index}] ")),
            (None, true) => Some(format!("[rank {}] ", source.rank)),
            (None, false) => self.json.then(String::new),
        }
    }

    fn print_new(
        &self,
        job: &Job<Value>,
        source: LogId,
        position: &mut LogPosition,
        label: Option<&str>,
        is_last: bool,
    ) -> Result<()> {
        loop {
            let mut bytes = job.read_log(source.stream, source.rank, position.offset)?;
            let is_at_end = bytes.is_empty();
            position.offset += bytes.len() as u64;
            if let Some(label) = label {
                bytes = self.labelled(
                    source,
                    label,
                    &mut position.lines,
                    &bytes,
                    is_at_end && is_last,
                )?;
            }
            self.write(source, &bytes)?;
            if is_at_end {
                return Ok(());
            }
        }
    }

    /// The lines that `bytes` complete, as they are printed.
    fn labelled(
        &self,
        source: LogId,
        label: &str,
        lines: &mut LogLines,
        bytes: &[u8],
        is_last: bool,
    ) -> Result<Vec<u8>> {
        let mut shown = Vec::new();
        for line in lines.push(bytes, is_last) {
            match lines.settle(&line) {
                // JSON has no label to overwrite, so it keeps all that was written.
                _ if self.json => shown.extend(self.line(source, label, &line, false)?),
                Some(settled) => shown.extend(self.line(source, label, &settled, false)?),
                None => {}
            }
        }
        if !self.json {
            lines.forget_overwritten();
        }
        Ok(shown)
    }

    fn print_bar(&self, source: LogId, label: &str, position: &mut LogPosition) -> Result<()> {
        let Some(bar) = position.bar_to_print(Instant::now()) else { return Ok(()) };
        self.write(source, &self.line(source, label, bar.as_bytes(), true)?)
    }

    fn line(&self, source: LogId, label: &str, text: &[u8], unfinished: bool) -> Result<Vec<u8>> {
        if !self.json {
            return Ok([label.as_bytes(), text, b"\n"].concat());
        }
        let line = LogLine { source, line: &String::from_utf8_lossy(text), unfinished };
        Ok((output::to_json(&line)? + "\n").into())
    }

    fn write(&self, source: LogId, bytes: &[u8]) -> Result<()> {
        match source.stream {
            _ if bytes.is_empty() => Ok(()),
            Stream::Stderr if self.stream.is_none() && !self.json => {
                output::write(io::stderr(), bytes)
            }
            _ => output::bytes(bytes),
        }
    }
}

/// The offset at which a log's last lines begin.
fn start_of_last_lines(
    job: &Job<Value>,
    LogId { stream, rank, .. }: LogId,
    lines: u64,
) -> Result<u64> {
    let length = job.log_length(stream, rank)?;
    // The last byte ends a line whatever it is.
    let (mut end, mut left) = (length.saturating_sub(1), lines);
    while left > 0 && end > 0 {
        let (start, mut bytes) = (end.saturating_sub(TAIL_STEP_BYTES), Vec::<u8>::new());
        while (bytes.len() as u64) < end - start
            && let more @ [_, ..] = &job.read_log(stream, rank, start + bytes.len() as u64)?[..]
        {
            bytes.extend(more);
        }
        bytes.truncate((end - start) as usize);
        for at in (0..bytes.len()).rev().filter(|at| bytes[*at] == b'\n') {
            left -= 1;
            if left == 0 {
                return Ok(start + at as u64 + 1);
            }
        }
        end = start;
    }
    Ok(if lines == 0 { length } else { 0 })
}

/// A tab has no fixed width, and a line that wraps unexpectedly cannot be redrawn.
fn live_line(label: &str, bar: &str) -> String {
    format!("{label}{}", one_line(&bar.replace('\t', " ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_is_printed_at_once_and_then_seldom_and_only_if_it_has_changed() {
        let (mut position, began) = (LogPosition::default(), Instant::now());
        let mut at = |seconds, written: &str| {
            position.lines.push(written.as_bytes(), false);
            position.bar_to_print(began + Duration::from_secs(seconds)).unwrap_or_default()
        };
        let printed = [at(0, "\r1/3"), at(4, "\r2/3"), at(5, ""), at(60, "\r2/3"), at(61, "\r3/3")];
        assert_eq!(printed, ["1/3", "", "2/3", "", "3/3"]);
    }
}
