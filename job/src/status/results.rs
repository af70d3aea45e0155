//! Results and inputs, and the errors that stand in for results.

use std::{
    cell::OnceCell,
    collections::{BTreeSet, HashMap},
    ops::Range,
};

use sendoff_store::{
    Attachment, Codec, Error, Failure, FinalState, Inputs, JobId, Result, TypedError, codec, error,
    lock, notice::printable, tail,
};
use serde_json::Value;

use crate::{
    CommandLine, Encoded, Shape, StoredJob,
    items::{Spans, each, only},
    origins::{Segment, Share},
    value::{self, ValueName},
};

/// How many inputs are read at once.
const INPUTS_PER_PAGE: usize = 4096;
const BYTES_PER_PAGE: usize = 4 << 20;
const SEGMENTS_PER_PAGE: usize = 4096;

impl StoredJob {
    /// For each span, its first item that a waiter must still wait for, or its end.
    ///
    /// It reads only the folder, and never sleeps. An item that cannot get an outcome is passed
    /// over, since [`results`](Self::results) gives its error.
    pub fn first_unfinished(&self, spans: &[Range<u64>]) -> Result<Vec<u64>> {
        if self.spec.computed.is_none() {
            return self.first_unfinished_own(spans);
        }
        let mut firsts = Vec::from_iter(spans.iter().map(|span| span.start));
        let (mut open, mut at_once) = (Vec::from_iter(0..spans.len()), 1);
        // Most spans are held up by their first segment, so later ones are read in growing steps.
        while !open.is_empty() {
            let (mut segments, mut reached) = (Vec::new(), Vec::new());
            for &at in &open {
                let before = segments.len();
                segments.extend(self.segments(firsts[at]..spans[at].end)?.take(at_once));
                reached.push(segments[before..].last().map_or(spans[at].end, Segment::end));
            }
            segments.sort_by_key(|segment| segment.theirs.start);
            let mut unfinished = BTreeSet::new();
            for share in Share::group(segments) {
                let found = share.origin.first_unfinished_own(&share.theirs)?;
                let all = share.firsts.iter().zip(&share.theirs).zip(found);
                let held_up = all.filter(|((_, span), found)| *found < span.end);
                unfinished
                    .extend(held_up.map(|((first, span), found)| first + (found - span.start)));
            }
            let mut reached = reached.into_iter();
            open.retain(|&at| {
                let end = reached.next().unwrap_or(spans[at].end);
                firsts[at] = unfinished.range(firsts[at]..end).next().copied().unwrap_or(end);
                firsts[at] == end && end < spans[at].end
            });
            at_once *= 8;
        }
        Ok(firsts)
    }

    fn first_unfinished_own(&self, spans: &[Range<u64>]) -> Result<Vec<u64>> {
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
        let mut segments = match self.segments(items) {
            Ok(segments) => segments.peekable(),
            Err(error) => return vec![Err(error)],
        };
        // Packed results are read a page at a time, and each of the others is a file to keep open.
        let mut page = Vec::from_iter(segments.next());
        while page.last().is_some_and(|last| last.origin.is_packed())
            && page.len() < SEGMENTS_PER_PAGE
        {
            let Some(next) = segments.next_if(|next| next.origin.is_packed()) else { break };
            page.push(next);
        }
        let order = Vec::from_iter(
            page.iter().map(|it| (it.origin.spec.id, it.theirs.end - it.theirs.start)),
        );
        let read = |share: &Share| {
            (share.origin.spec.id, share.origin.own_results(&share.theirs, rank).into_iter())
        };
        let mut read: HashMap<_, _> = Share::group(page).iter().map(read).collect();
        let mut results = Vec::new();
        for (origin, count) in order {
            let wanted = results.len() + count as usize;
            results.extend(read.get_mut(&origin).into_iter().flatten().take(count as usize));
            if results.len() < wanted {
                break;
            }
        }
        results
    }

    fn own_results(&self, items: Spans, rank: u32) -> Vec<Result<Encoded>> {
        let outcomes = self.storage.outcomes(items, rank);
        if outcomes.is_empty() {
            return each(items).take(1).filter_map(|item| self.item_error(item)).map(Err).collect();
        }
        let marked = OnceCell::new();
        let explain = |item, failure| {
            let marked =
                marked.get_or_init(|| self.paths.marked_pruned()).as_ref().map_err(Clone::clone)?;
            Err(self.explain(item, if marked.contains(&item) { Failure::Pruned } else { failure }))
        };
        each(items)
            .zip(outcomes)
            .map(|(item, outcome)| outcome?.or_else(|why| explain(item, why)))
            .collect()
    }

    /// The error of the user's own type that one of its own items has failed with.
    pub(super) fn typed_error(&self, item: u64, failure: &Failure) -> Option<TypedError> {
        let Failure::Task { .. } = failure else { return None };
        let bytes = self.storage.attachment(item, Attachment::TypedError).ok()??;
        codec::decode(Codec::MessagePack, &bytes[..]).ok()
    }

    /// The job that has failed by itself at the start of a chain of failed dependencies.
    fn first_cause(&self, failure: &Failure) -> Option<(JobId, Failure)> {
        let before = |failure: &Failure| {
            let Failure::Dependency { parent: id } = failure else { return None };
            let parent = Self::open(&self.folder, *id).ok()?;
            let has_failed = |_, state| {
                Ok(matches!(state, Ok(Some(FinalState::Failed | FinalState::Cancelled))))
            };
            let item = parent.select(&[parent.items(id.index())], has_failed).ok()?.get(0)?;
            let (origin, theirs) = parent.origin(item).ok()?;
            Some((
                parent.item_id(item),
                origin.storage.outcomes(&only(theirs), 0).pop()?.ok()?.err()?,
            ))
        };
        std::iter::successors(before(failure), |(_, failure)| before(failure)).take(16).last()
    }

    /// The error for a failed item: the job, the node, the cause, the log and the log's last lines.
    fn explain(&self, item: u64, failure: Failure) -> Error {
        let (rank, node) = self.storage.failed_at(item).unwrap_or_default();
        let mut message = format!("job {}", self.item_id(item));
        message.extend(self.spec.options.name.iter().map(|name| format!(" ({name})")));
        message += if matches!(failure, Failure::Cancelled | Failure::Pruned) {
            " has no result"
        } else {
            " failed"
        };
        message.extend(node.iter().map(|node| format!(" on {node}")));
        let has_ranks = self.spec.options.ranks() > 1;
        message.extend((has_ranks && node.is_some()).then(|| format!(" in rank {rank}")));
        message += &format!(": {failure}");
        if let Some((id, cause)) = self.first_cause(&failure) {
            message += &format!("\nit began with job {id}: {cause}");
        }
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
        let typed = self.typed_error(item, &failure);
        error::failed(failure, typed, printable(&message))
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

    /// The inputs of some of the first items, and of one at least. A map over results has those of its parents.
    pub fn inputs(&self, items: Range<u64>) -> Result<Vec<Result<Value, error::SentError>>> {
        if let Some(array) = self.input_array()? {
            return array.inputs(items);
        }
        let (spec, mut page, mut total) = (&self.spec, Vec::new(), 0);
        let items = items.take(INPUTS_PER_PAGE);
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
