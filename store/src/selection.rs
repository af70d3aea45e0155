//! A sorted set of indices, kept as intervals so that ten million in a row cost nothing.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Indices in rising order. Each has a *position*: how many come before it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<(u64, u64)>", into = "Vec<(u64, u64)>")]
pub struct Selection {
    /// Each interval, with the position of its first index.
    spans: Vec<(Range<u64>, u64)>,
}

impl Selection {
    /// Adds the indices of `range` that are above all those present.
    pub fn extend(&mut self, range: Range<u64>) {
        let position = self.len();
        match self.spans.last_mut() {
            Some((last, _)) if range.start <= last.end => last.end = last.end.max(range.end),
            _ if range.is_empty() => {}
            _ => self.spans.push((range, position)),
        }
    }

    pub fn push(&mut self, index: u64) {
        self.extend(index..index.saturating_add(1));
    }

    /// The indices of spans that may overlap, and be in any order.
    pub fn covering(spans: impl IntoIterator<Item = Range<u64>>) -> Self {
        let (mut spans, mut selection) = (Vec::from_iter(spans), Self::default());
        spans.sort_unstable_by_key(|span| span.start);
        spans.into_iter().for_each(|span| selection.extend(span));
        selection
    }

    pub fn contains(&self, index: u64) -> bool {
        self.position(index).is_some()
    }

    /// Its spans, cut down to `range`.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> + '_ {
        let skipped = self.spans.partition_point(|(span, _)| span.end <= range.start);
        let cut = self.spans[skipped..].iter();
        let cut = cut.map(move |(span, _)| span.start.max(range.start)..span.end.min(range.end));
        cut.take_while(|span| !span.is_empty())
    }

    pub fn len(&self) -> u64 {
        self.spans.last().map_or(0, |(span, position)| position + (span.end - span.start))
    }

    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// The index at `position`.
    pub fn get(&self, position: u64) -> Option<u64> {
        let at = self.spans.partition_point(|(_, first)| *first <= position).checked_sub(1)?;
        let (span, first) = &self.spans[at];
        span.start.checked_add(position - first).filter(|index| *index < span.end)
    }

    pub fn position(&self, index: u64) -> Option<u64> {
        let at = self.spans.partition_point(|(span, _)| span.end <= index);
        let (span, first) = self.spans.get(at)?;
        span.contains(&index).then(|| first + (index - span.start))
    }

    pub fn spans(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        self.spans.iter().map(|(span, _)| span.clone())
    }

    pub fn iter(&self) -> impl Iterator<Item = u64> + '_ {
        self.spans().flatten()
    }
}

impl From<Range<u64>> for Selection {
    fn from(range: Range<u64>) -> Self {
        vec![(range.start, range.end)].into()
    }
}

impl From<Vec<(u64, u64)>> for Selection {
    fn from(spans: Vec<(u64, u64)>) -> Self {
        let mut selection = Self::default();
        spans.into_iter().for_each(|(start, end)| selection.extend(start..end));
        selection
    }
}

impl From<Selection> for Vec<(u64, u64)> {
    fn from(selection: Selection) -> Self {
        selection.spans().map(|span| (span.start, span.end)).collect()
    }
}

impl FromIterator<u64> for Selection {
    fn from_iter<I: IntoIterator<Item = u64>>(rising: I) -> Self {
        let mut selection = Self::default();
        rising.into_iter().for_each(|index| selection.push(index));
        selection
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_plain_list() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let list: Vec<u64> = (0..40).filter(|_| random.bool()).collect();
            let selection: Selection = list.iter().copied().collect();
            assert_eq!(selection.iter().collect::<Vec<_>>(), list);
            assert_eq!(selection.len(), list.len() as u64);
            for n in 0..45 {
                assert_eq!(selection.get(n), list.get(n as usize).copied());
                let position = list.iter().position(|index| *index == n);
                assert_eq!(selection.position(n), position.map(|at| at as u64));
            }
        }
    }
}
