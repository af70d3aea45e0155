//! What the claims on one range say of its items.

use std::{collections::BTreeMap, ops::Range, path::PathBuf};

use super::{
    Attachment, Claim, ClaimWriter, FailedAttempt, FinalState, PackedRun, PackedRunDir, Tally,
    claim::{ClaimRecord, numbers, tag},
};
use crate::{Failure, Result, Stream, error, records::RecordReader};

/// An item's outcome. If it has two, the one in the earlier claim stands.
#[derive(Clone, Copy, Debug)]
pub struct ItemView {
    pub final_state: FinalState,
    claim: u32,
    place: u32,
    offset: u64,
    /// True if its last attempt left a mark, which one that prints nothing need not.
    is_marked: bool,
}

#[derive(Default)]
struct ClaimFile {
    path: PathBuf,
    claim: Option<Claim>,
    /// How far the file has been read and found sound.
    sound: u64,
    is_sealed: bool,
    marks: Vec<(usize, [u64; 2])>,
    /// True if the last record that was read is a mark.
    ends_in_mark: bool,
}

/// Items are named by their *place* in the range, counted from 0.
pub struct RangeView {
    dir: PackedRunDir,
    range: usize,
    files: Vec<ClaimFile>,
    items: Vec<Option<ItemView>>,
    failed_attempts: BTreeMap<usize, Vec<FailedAttempt>>,
    /// The claim and the offset of each place's latest record with each tag.
    attachments: BTreeMap<(usize, u8), (u32, u64)>,
    tally: Tally,
    reader: Option<(u32, RecordReader)>,
}

impl RangeView {
    /// A view that has read nothing yet.
    pub fn new(dir: &PackedRunDir, run: &PackedRun, range: usize) -> Self {
        let items = vec![None; run.range(range).count()];
        let (files, failed_attempts, attachments, tally, reader) = Default::default();
        Self { dir: dir.clone(), range, files, items, failed_attempts, attachments, tally, reader }
    }

    /// Reads what is new in the claims up to the number `latest`.
    pub fn refresh(&mut self, latest: u32) -> Result<()> {
        self.reader = None;
        for number in 1..=latest {
            if self.files.len() < number as usize {
                let path = self.dir.claim_path(self.range, number);
                let sound = RecordReader::FIRST;
                self.files.push(ClaimFile { path, sound, ..Default::default() });
            }
            if !self.files[number as usize - 1].is_sealed {
                self.read_on(number)?;
            }
        }
        Ok(())
    }

    fn read_on(&mut self, number: u32) -> Result<()> {
        let file = &mut self.files[number as usize - 1];
        let mut reader = RecordReader::open(&file.path)?;
        while let Some(record) = ClaimRecord::read(&mut reader, file.sound)? {
            let ClaimRecord { tag, place, payload, next } = record;
            let (offset, at) = (file.sound, place as usize);
            match (tag, self.items.get_mut(at)) {
                (tag::VALUE | tag::FAILURE, Some(item @ None)) => {
                    let is_cancel =
                        || matches!(serde_json::from_slice(payload), Ok(Failure::Cancelled));
                    let final_state = match tag {
                        tag::VALUE => FinalState::Completed,
                        _ if is_cancel() => FinalState::Cancelled,
                        _ => FinalState::Failed,
                    };
                    let is_marked = file.ends_in_mark;
                    *item = Some(ItemView { final_state, claim: number, place, offset, is_marked });
                    self.tally.count(Some(final_state));
                }
                (tag::CLAIM, _) => file.claim = serde_json::from_slice(payload).ok(),
                (tag::FAILED_ATTEMPT, _) => {
                    let earlier = self.failed_attempts.entry(at).or_default();
                    earlier.extend(serde_json::from_slice(payload));
                    self.attachments.remove(&(at, Attachment::TypedError as u8));
                }
                (tag::MARK, _) => file.marks.extend(numbers(payload).map(|lengths| (at, lengths))),
                (tag::SEAL, _) => file.is_sealed = true,
                (tag::VALUE | tag::FAILURE, _) => {}
                (_, Some(None)) => _ = self.attachments.insert((at, tag), (number, offset)),
                _ => {}
            }
            (file.sound, file.ends_in_mark) = (next, tag == tag::MARK);
        }
        Ok(())
    }

    pub fn tally(&self) -> Tally {
        self.tally
    }

    pub fn is_finished(&self) -> bool {
        self.tally.total() == self.items.len() as u64
    }

    pub fn item(&self, place: usize) -> Option<ItemView> {
        self.items.get(place).copied().flatten()
    }

    pub fn failed_attempts(&self, place: usize) -> &[FailedAttempt] {
        self.failed_attempts.get(&place).map_or(&[], Vec::as_slice)
    }

    /// Items run in order, so this is the one that a holder is at.
    pub fn first_unfinished(&self) -> Option<usize> {
        self.items.iter().position(Option::is_none)
    }

    /// True if the range has a holder, which is at this item.
    pub fn is_current(&self, place: usize) -> bool {
        self.holder().is_some() && self.first_unfinished() == Some(place)
    }

    /// How often an item was started. A cancelled item's record does not say that it had begun.
    pub fn attempts(&self, place: usize) -> u32 {
        let has_run = self.item(place).map(|item| item.final_state != FinalState::Cancelled);
        let has_last = has_run.unwrap_or_else(|| self.is_current(place));
        self.failed_attempts(place).len() as u32 + u32::from(has_last)
    }

    /// The claim that has not been let go of, if there is one.
    pub fn holder(&self) -> Option<&Claim> {
        self.files.last().filter(|file| !file.is_sealed)?.claim.as_ref()
    }

    /// The claim under which an item ended, or else the latest.
    pub fn claim_of(&self, place: usize) -> Option<&Claim> {
        let number = self.item(place).map_or(self.files.len(), |item| item.claim as usize);
        self.files.get(number.checked_sub(1)?)?.claim.as_ref()
    }

    /// Opens the latest claim that has been read, for its holder to go on writing.
    pub fn writer(&self) -> Result<ClaimWriter> {
        let path = self.dir.claim_path(self.range, self.files.len() as u32);
        match self.files.last() {
            Some(file) if file.claim.is_some() => ClaimWriter::open(&path, file.sound),
            _ => Err(error::damaged(&path, "it does not name its worker")),
        }
    }

    /// An item's encoded result, or its failure.
    pub fn outcome(&mut self, item: ItemView) -> Result<Result<&[u8], Failure>> {
        let path = &self.files[item.claim as usize - 1].path;
        let reader = match self.reader.take() {
            Some((claim, reader)) if claim == item.claim => reader,
            _ => RecordReader::open(path)?,
        };
        let (_, reader) = self.reader.insert((item.claim, reader));
        let damaged = || error::damaged(path, format!("at byte {}", item.offset));
        // Whoever finds a claim damaged cuts it there, and goes on with other records in that place.
        let record =
            ClaimRecord::read(reader, item.offset)?.filter(|record| record.place == item.place);
        let ClaimRecord { tag, payload, .. } = record.ok_or_else(damaged)?;
        match (tag, item.final_state) {
            (tag::VALUE, FinalState::Completed) => Ok(Ok(payload)),
            (tag::FAILURE, FinalState::Failed | FinalState::Cancelled) => {
                serde_json::from_slice(payload).map(Err).map_err(|_| damaged())
            }
            _ => Err(damaged()),
        }
    }

    /// What an item has left beside its outcome.
    pub fn attachment(&self, place: usize, kind: Attachment) -> Result<Option<Vec<u8>>> {
        let Some(&(claim, offset)) = self.attachments.get(&(place, kind as u8)) else {
            return Ok(None);
        };
        let mut reader = RecordReader::open(&self.files[claim as usize - 1].path)?;
        let record = ClaimRecord::read(&mut reader, offset)?;
        let is_it =
            |record: &ClaimRecord| (record.tag, record.place as usize) == (kind as u8, place);
        Ok(record.filter(is_it).map(|record| record.payload.to_vec()))
    }

    /// Closes the file that [`outcome`](Self::outcome) keeps open.
    pub fn close(&mut self) {
        self.reader = None;
    }

    /// The parts of the claims' logs that an item printed, in order.
    pub fn printed(&self, place: usize, stream: Stream) -> Vec<(PathBuf, Range<u64>)> {
        let mut parts = Vec::new();
        for (number, file) in (1..).zip(&self.files) {
            let (log, mut start) = (Claim::log(&file.path, stream), 0);
            for (marked, lengths) in &file.marks {
                let end = lengths[stream as usize];
                if *marked == place && start < end {
                    parts.push((log.clone(), start..end));
                }
                start = end;
            }
            // What follows the last mark is from the item that this claim had reached.
            let reached =
                self.items.iter().position(|item| item.is_none_or(|item| item.claim > number));
            if !file.is_sealed && reached == Some(place) {
                parts.push((log, start..u64::MAX));
            }
        }
        parts
    }

    /// The part of a log that an item printed in the attempt that gave it its outcome.
    pub fn printed_last(&self, place: usize, stream: Stream) -> Option<(PathBuf, Range<u64>)> {
        let item = self.item(place).filter(|item| item.is_marked)?;
        let file = self.files.get(item.claim as usize - 1)?;
        let last = file.marks.iter().rposition(|(marked, _)| *marked == place)?;
        let length = |mark: usize| file.marks[mark].1[stream as usize];
        Some((Claim::log(&file.path, stream), last.checked_sub(1).map_or(0, length)..length(last)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_claim_carries_on_after_a_torn_record() {
        let temp = tempfile::tempdir().unwrap();
        let (dir, time) = (PackedRunDir::of(temp.path(), 1), jiff::Timestamp::UNIX_EPOCH);
        let (items, fresh) = ((0..3).into(), Default::default());
        let run = PackedRun {
            number: 1,
            items,
            fresh,
            workers: 0..1,
            batch: "job".into(),
            ends: vec![3],
            time,
        };
        let claim = Claim { worker: 0, attempt: 1, node: "n1".into(), parents: None, time };
        let take = |number| {
            assert!(claim.create(&dir.claim_path(0, number)).unwrap());
            assert!(!claim.create(&dir.claim_path(0, number)).unwrap());
            let mut view = RangeView::new(&dir, &run, 0);
            view.refresh(number).unwrap();
            view
        };

        let mut first = take(1).writer().unwrap();
        first.value(0, b"zero").and(first.value(1, b"torn")).and(first.flush()).unwrap();
        first.file.set_len(first.file.metadata().unwrap().len() - 1).unwrap();

        let mut view = take(2);
        assert_eq!(view.first_unfinished(), Some(1));
        let mut second = view.writer().unwrap();
        second
            .value(0, b"again")
            .and(second.value(1, b"one"))
            .and(second.failure(2, &Failure::TimedOut))
            .unwrap();
        let tally = Tally { completed: 2, failed: 1, ..Tally::default() };
        second.seal(tally).unwrap();

        view.refresh(2).unwrap();
        let outcomes = [0, 1, 2]
            .map(|place| view.outcome(view.item(place).unwrap()).unwrap().map(<[u8]>::to_vec));
        assert_eq!(outcomes, [Ok(b"zero".to_vec()), Ok(b"one".to_vec()), Err(Failure::TimedOut)]);
        assert_eq!(view.tally(), tally);
        assert_eq!(Claim::summary(&dir.claim_path(0, 1)).unwrap().1, None);
        assert_eq!(Claim::summary(&dir.claim_path(0, 2)).unwrap().1, Some(tally));
    }
}
