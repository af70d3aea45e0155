//! Which item of which job each of a job's items stands for, or goes on from.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::JobId;

/// Items that are next to each other in both jobs share a span, so a million in order cost nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ItemMap {
    pub jobs: Vec<JobId>,
    spans: Vec<MappedSpan>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "(u64, u32, u32, u64)", into = "(u64, u32, u32, u64)")]
pub struct MappedSpan {
    pub first: u64,
    pub len: u32,
    /// The other job's position in [`ItemMap::jobs`].
    pub job: u32,
    /// The other job's item for `first`.
    pub their_first: u64,
}

impl MappedSpan {
    pub fn end(&self) -> u64 {
        self.first.saturating_add(self.len.into())
    }
}

impl From<(u64, u32, u32, u64)> for MappedSpan {
    fn from((first, len, job, their_first): (u64, u32, u32, u64)) -> Self {
        Self { first, len, job, their_first }
    }
}

impl From<MappedSpan> for (u64, u32, u32, u64) {
    fn from(span: MappedSpan) -> Self {
        (span.first, span.len, span.job, span.their_first)
    }
}

impl ItemMap {
    /// Adds an item that is above all those present.
    pub fn push(&mut self, item: u64, job: JobId, theirs: u64) {
        let job = self.jobs.iter().rposition(|known| *known == job).unwrap_or_else(|| {
            self.jobs.push(job);
            self.jobs.len() - 1
        }) as u32;
        match self.spans.last_mut() {
            Some(last)
                if (last.end(), last.job, last.their_first + u64::from(last.len))
                    == (item, job, theirs)
                    && last.len < u32::MAX =>
            {
                last.len += 1;
            }
            _ => self.spans.push(MappedSpan { first: item, len: 1, job, their_first: theirs }),
        }
    }

    pub fn get(&self, item: u64) -> Option<(JobId, u64)> {
        let span = self.within(item..item.saturating_add(1)).next()?;
        Some((*self.jobs.get(span.job as usize)?, span.their_first))
    }

    /// The spans, cut down to `items`.
    pub fn within(&self, items: Range<u64>) -> impl Iterator<Item = MappedSpan> {
        let skipped = self.spans.partition_point(|span| span.end() <= items.start);
        self.spans[skipped..].iter().map_while(move |span| {
            let (first, end) = (span.first.max(items.start), span.end().min(items.end));
            let their_first = span.their_first.saturating_add(first - span.first);
            (first < end).then(|| MappedSpan {
                first,
                len: (end - first) as u32,
                their_first,
                ..*span
            })
        })
    }

    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::id;

    #[test]
    fn agrees_with_a_plain_list() {
        let jobs = [id::generate(), id::generate()];
        sendoff_testing::cases(200, |random| {
            let entry = |item| {
                let theirs = item + u64::from(random.u8(..8) == 0);
                (random.u8(..6) > 0).then_some((jobs[usize::from(random.u8(..8) == 0)], theirs))
            };
            let (list, mut map) = (Vec::from_iter((0..40).map(entry)), ItemMap::default());
            for (item, entry) in (0..).zip(&list) {
                entry.inspect(|(job, theirs)| map.push(item, *job, *theirs));
            }
            assert_eq!(Vec::from_iter((0..40).map(|item| map.get(item))), list);
            let covered: u32 = map.within(7..31).map(|span| span.len).sum();
            assert_eq!(covered as usize, list[7..31].iter().flatten().count());
        });
    }
}
