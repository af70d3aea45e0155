//! Results and inputs, and the errors that stand in for results.

use std::ops::Range;

use sendoff_store::{Error, Failure, Inputs, Result, error, lock, notice::printable, tail};
use serde_json::Value;

use crate::{
    CommandLine, Encoded, Shape, StoredJob,
    value::{self, ValueName},
};

/// How many inputs are read at once.
const INPUTS_PER_PAGE: usize = 4096;
const BYTES_PER_PAGE: usize = 4 << 20;

impl StoredJob {
    /// For each span, its first item that a waiter must still wait for, or its end.
    ///
    /// It reads only the folder, and never sleeps. An item that cannot get an outcome is passed
    /// over, since [`results`](Self::results) gives its error.
    pub fn first_unfinished(&self, spans: &[Range<u64>]) -> Result<Vec<u64>> {
        let mut firsts = self.storage.first_unfinished(spans)?;
        for (span, first) in spans.iter().zip(&mut firsts) {
            while *first < span.end && self.item_error(*first).is_some() {
                let rest = *first + 1..span.end;
                *first = self.storage.first_unfinished(&[rest])?[0];
            }
            if *first > span.start && self.storage.files().late.are_possible() {
                *first = self.storage.first_late(span.start..*first)?;
            }
        }
        let is_stuck = spans.iter().zip(&firsts).all(|(span, first)| span.start == *first);
        lock(&self.polling).job_error.clone().filter(|_| is_stuck).map_or(Ok(firsts), Err)
    }

    fn item_error(&self, item: u64) -> Option<Error> {
        lock(&self.polling).item_errors.get(&item).cloned()
    }

    /// The results of some of the first items, up to one that has no outcome, as `rank` has them.
    pub fn results(&self, items: Range<u64>, rank: u32) -> Vec<Result<Encoded>> {
        let outcomes = self.storage.outcomes(items.clone(), rank);
        if outcomes.is_empty() {
            return items.take(1).filter_map(|item| self.item_error(item)).map(Err).collect();
        }
        let outcomes = items.zip(outcomes);
        outcomes.map(|(item, outcome)| outcome?.map_err(|why| self.explain(item, why))).collect()
    }

    /// The error for a failed item: the job, the node, the cause, the log and the log's last lines.
    fn explain(&self, item: u64, failure: Failure) -> Error {
        let (rank, node) = self.storage.failed_at(item).unwrap_or_default();
        let mut message = format!("job {}", self.item_id(item));
        message.extend(self.spec.options.name.iter().map(|name| format!(" ({name})")));
        message += if failure == Failure::Cancelled { " has no result" } else { " failed" };
        message.extend(node.iter().map(|node| format!(" on {node}")));
        let has_ranks = self.spec.options.ranks() > 1;
        message.extend((has_ranks && node.is_some()).then(|| format!(" in rank {rank}")));
        message += &format!(": {failure}");
        if matches!(failure, Failure::Lost { .. } | Failure::Launch { .. }) {
            message.extend(self.explain_move().map(|(moved, cure)| format!("\n{moved}; {cure}")));
        }
        let stream = self.error_stream(item).unwrap_or(self.spec.options.error_stream());
        if let Some((log, part)) =
            self.storage.log_parts(item, stream, rank).unwrap_or_default().pop()
            && let Some(lines) = tail::last_lines(&log, part)
        {
            message += &format!("\nlog: {}", log.display());
            message.extend((!lines.is_empty()).then(|| format!("\n{lines}")));
        }
        error::failed(failure, printable(&message))
    }

    pub(super) fn command_of(&self, item: u64) -> Result<Option<Vec<String>>> {
        if self.spec.shape != Shape::Commands {
            return Ok(self.spec.command.clone());
        }
        let mut inputs = Inputs::open(&self.paths.inputs())?;
        let line: CommandLine =
            self.spec.input.decode(inputs.get(item)?, &ValueName("command", self.item_id(item)))?;
        Ok(Some(line.words()))
    }

    /// The inputs of at least one item, from `first` on.
    pub fn inputs(&self, first: u64) -> Result<Vec<Result<Value, error::SentError>>> {
        let (spec, mut page, mut total) = (&self.spec, Vec::new(), 0);
        let items = (first..spec.len).take(INPUTS_PER_PAGE);
        if !matches!(spec.shape, Shape::Map | Shape::Commands) {
            return Ok(items.map(|_| Ok(spec.command.clone().into())).collect());
        }
        let mut inputs = Inputs::open(&self.paths.inputs())?;
        for item in items {
            let input = inputs.get(item).inspect(|bytes| total += bytes.len());
            page.push(input.and_then(|bytes| self.show_input(item, bytes)).map_err(Into::into));
            if total >= BYTES_PER_PAGE {
                break;
            }
        }
        Ok(page)
    }

    fn show_input(&self, item: u64, bytes: &[u8]) -> Result<Value> {
        let (label, what) = (&self.spec.input, ValueName("input", self.item_id(item)));
        if self.spec.shape == Shape::Map {
            return value::decode(label, bytes, &what);
        }
        let line: CommandLine = label.decode(bytes, &what)?;
        let recorded = line.input.as_ref().and_then(|text| serde_json::from_str(text).ok());
        Ok(recorded.unwrap_or_else(|| line.words().into()))
    }
}
