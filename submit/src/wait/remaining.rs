//! What a wait still needs of one job, and reading it from the folder. The agent uses this too.

use std::{collections::VecDeque, ops::Range};

use sendoff_job::{Encoded, StoredJob};
use sendoff_store::Result;
use serde::{Deserialize, Serialize};

use crate::ssh::wire;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum WaitGoal {
    /// The final state of one item, or with `None` of the job. It is given as one encoded result.
    State(Option<u64>),
    /// The result that this rank has for each item, in the order of the items.
    Results { rank: u32 },
    /// Each item's result as soon as it is there.
    ResultsInAnyOrder,
}

/// An item's index, and its result or the error that stands in for it.
pub(super) type ItemResult = (u64, Result<Encoded>);

/// The items are in spans, each given out in order. A span is in only one of the two lists.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Remaining {
    pub goal: WaitGoal,
    /// The spans whose first item is not known to have finished.
    pub unfinished: Vec<Range<u64>>,
    /// The spans that begin with finished items, each with the index at which those end.
    pub readable: VecDeque<(Range<u64>, u64)>,
}

impl Remaining {
    pub fn is_done(&self) -> bool {
        self.unfinished.is_empty() && self.readable.is_empty()
    }

    /// Finds the items that have finished. It neither reads a result nor calls a scheduler.
    pub fn scan(&mut self, job: &StoredJob) -> Result<()> {
        if self.goal == WaitGoal::ResultsInAnyOrder {
            self.unfinished = job.strides().unwrap_or_else(|_| self.unfinished.clone());
            self.goal = WaitGoal::Results { rank: 0 };
        }
        let mut firsts = job.first_unfinished(&self.unfinished)?.into_iter();
        self.unfinished.retain_mut(|span| {
            let first = firsts.next().unwrap_or(span.start);
            let is_readable = match self.goal {
                WaitGoal::State(_) => {
                    span.start = first;
                    span.is_empty()
                }
                _ => span.start < first,
            };
            self.readable.extend(is_readable.then(|| (span.clone(), first)));
            !is_readable && !span.is_empty()
        });
        Ok(())
    }

    /// Reads the next few results that `scan` has found. It gives none when all have been read.
    ///
    /// An item that has just been restarted, or whose file does not show yet, is awaited again.
    pub fn read(&mut self, job: &StoredJob) -> Vec<ItemResult> {
        while let Some((span, finished_end)) = self.readable.pop_front() {
            let results = match self.goal {
                WaitGoal::State(item) => match job.state(item) {
                    Ok(state) if !state.is_finished() => {
                        self.unfinished.push(job.items(item));
                        continue;
                    }
                    state => vec![state.and_then(|state| wire::encode(&state)).map(Encoded::Bytes)],
                },
                WaitGoal::Results { rank } => job.results(span.start..finished_end, rank),
                WaitGoal::ResultsInAnyOrder => job.results(span.start..finished_end, 0),
            };
            let rest = span.start + results.len() as u64..span.end;
            if !results.is_empty() && rest.start < finished_end {
                self.readable.push_front((rest, finished_end));
            } else if !rest.is_empty() {
                self.unfinished.push(rest);
            }
            if !results.is_empty() {
                return (span.start..).zip(results).collect();
            }
        }
        Vec::new()
    }

    /// Gives up on one more item, after an error, and returns its index.
    pub fn give_up_next(&mut self) -> Option<u64> {
        self.unfinished.extend(self.readable.drain(..).map(|(span, _)| span));
        let span = self.unfinished.pop()?;
        let rest = span.start + 1..span.end;
        let is_one_result = matches!(self.goal, WaitGoal::State(_));
        self.unfinished.extend((!is_one_result && !rest.is_empty()).then_some(rest));
        Some(span.start)
    }
}
