//! Results and inputs, and the errors that stand in for results.

use std::{fmt, ops::Range};

use sendoff_runner::{
    command::Line,
    job::{Encoded, ItemOutcome, Shape},
    tail,
};
use sendoff_store::{error, inputs::Inputs, notice::printable, unit::Attempt};
use serde::de::DeserializeOwned;

use super::Core;
use crate::{Error, Failure, JobId, Result, Stream, Value, value};

/// Names a value in a message, without making the text unless there is one.
struct Of(&'static str, JobId);

impl fmt::Display for Of {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} of job {}", self.0, self.1)
    }
}

impl Core {
    /// Spans that cover all items, within which items tend to finish in order.
    pub fn strides(&self) -> Vec<Range<u64>> {
        match self.job.is_packed() {
            true => self.job.packed().strides().unwrap_or_else(|_| vec![self.items(None)]),
            false => self.items(None).map(|item| item..item + 1).collect(),
        }
    }

    /// The outcomes of some of the first items, up to one that has none.
    pub fn outcomes(&self, items: Range<u64>) -> Vec<ItemOutcome> {
        self.job.outcomes(items, 0)
    }

    pub fn decode<R: DeserializeOwned>(&self, item: u64, outcome: ItemOutcome) -> Result<R> {
        let what = Of("result", self.job.item_id(item));
        match outcome? {
            Ok(Encoded::Bytes(bytes)) => value::decode(&self.spec().result, &bytes[..], &what),
            Ok(Encoded::File(file)) => value::decode(&file.label, file.body, &what),
            Err(failure) => Err(self.explain(item, failure)),
        }
    }

    /// How many ranks a completed item has results from.
    pub fn ranks(&self, item: u64) -> Result<u32> {
        if self.job.is_packed() {
            return Ok(1);
        }
        let view = self.job.look(item)?;
        let attempt = view.outcome()?.and_then(|outcome| outcome.attempt);
        attempt.map_or(Ok(1), |number| Ok(view.unit.read::<Attempt>(number)?.world_size))
    }

    pub fn result_of_rank<R: DeserializeOwned>(&self, item: u64, rank: u32) -> Result<R> {
        let restarted = || {
            Err(error::invalid(format!(
                "job {} was restarted while it was read",
                self.id(Some(item))
            )))
        };
        self.job
            .outcomes(item..item + 1, rank)
            .pop()
            .map_or_else(restarted, |outcome| self.decode(item, outcome))
    }

    /// The error for a failed item: the job, the node, the cause, the log and the log's last lines.
    fn explain(&self, item: u64, failure: Failure) -> Error {
        let (rank, node) = match self.job.is_packed() {
            true => {
                (0, self.job.packed().describe(item).ok().and_then(|item| Some(item.claim?.node)))
            }
            false => {
                let outcome = self.job.look(item).and_then(|view| view.outcome()).ok().flatten();
                outcome.map_or((0, None), |outcome| (outcome.rank, outcome.node))
            }
        };
        let mut message = format!("job {}", self.job.item_id(item));
        message.extend(self.spec().options.name.iter().map(|name| format!(" ({name})")));
        message += if failure == Failure::Cancelled { " has no result" } else { " failed" };
        message.extend(node.iter().map(|node| format!(" on {node}")));
        message.extend(
            (self.spec().options.ranks() > 1 && node.is_some()).then(|| format!(" in rank {rank}")),
        );
        message += &format!(": {failure}");
        let stream = if self.spec().options.merge_stderr == Some(true) {
            Stream::Stdout
        } else {
            Stream::Stderr
        };
        if let Some((log, part)) = self.log_parts(item, stream, rank).unwrap_or_default().pop()
            && let Some(lines) = tail::last_lines(&log, part)
        {
            message += &format!("\nlog: {}", log.display());
            message.extend((!lines.is_empty()).then(|| format!("\n{lines}")));
        }
        error::failed(failure, printable(&message))
    }

    pub(super) fn command_of(&self, item: u64) -> Result<Option<Vec<String>>> {
        if self.spec().shape != Shape::Commands {
            return Ok(self.spec().command.clone());
        }
        let mut inputs = Inputs::open(&self.job.inputs_path())?;
        let line: Line =
            self.spec().input.decode(inputs.get(item)?, &Of("command", self.job.item_id(item)))?;
        Ok(Some(line.words()))
    }

    pub fn inputs(&self) -> impl Iterator<Item = Result<Value>> + use<> {
        let job = self.job.clone();
        let mut inputs = matches!(job.spec.shape, Shape::Map | Shape::Commands)
            .then(|| Inputs::open(&job.inputs_path()));
        self.items(None).map(move |item| {
            let Some(inputs) = &mut inputs else { return Ok(job.spec.command.clone().into()) };
            let bytes = inputs.as_mut().map_err(|error| error.clone())?.get(item)?;
            let what = Of("input", job.item_id(item));
            if job.spec.shape == Shape::Map {
                return value::decode(&job.spec.input, bytes, &what);
            }
            let line: Line = job.spec.input.decode(bytes, &what)?;
            let recorded = line.input.as_ref().and_then(|text| serde_json::from_str(text).ok());
            Ok(recorded.unwrap_or_else(|| line.words().into()))
        })
    }
}
