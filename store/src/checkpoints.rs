//! Numbered saves, and which of them every rank has.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use crate::{Result, err, failpoint, files};

/// A save: the attempt, and how many saves the rank had made in it.
pub type Number = (u32, u64);

/// Stands for all later saves of a rank that has returned its result.
const FINISHED: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Save {
    number: Number,
    rank: u32,
    world_size: u32,
}

impl Save {
    fn name(self) -> String {
        format!("save.{}.{}.{}.{}", self.number.0, self.number.1, self.rank, self.world_size)
    }

    fn parse(name: &str) -> Option<Self> {
        let mut fields = name.strip_prefix("save.")?.split('.');
        let number = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        let (rank, world_size) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        Some(Self { number, rank, world_size })
    }
}

/// The newest number that every rank has committed, and how many ranks that is.
fn newest_whole(saves: &[Save]) -> Option<(Number, u32)> {
    let mut ranks: BTreeMap<(Number, u32), BTreeSet<u32>> = BTreeMap::new();
    for save in saves {
        ranks.entry((save.number, save.world_size)).or_default().insert(save.rank);
    }
    let whole = |(&(number, world_size), have): (&(Number, u32), &BTreeSet<u32>)| {
        let finished = ranks.get(&((number.0, FINISHED), world_size));
        let count = finished.map_or(have.len(), |finished| have.union(finished).count());
        (number.1 != FINISHED && count == world_size as usize).then_some((number, world_size))
    };
    ranks.iter().rev().find_map(whole)
}

/// The save that `rank` resumes from: its own newest that is not past `whole`.
fn own(saves: &[Save], whole: Number, rank: u32) -> Option<Save> {
    let usable =
        |save: &&Save| save.rank == rank && save.number <= whole && save.number.1 != FINISHED;
    saves.iter().filter(usable).max().copied()
}

/// How many calls of `checkpoint` a rank had entered when a round of voting on a save began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vote {
    pub round: u64,
    pub rank: u32,
    pub calls: u64,
    pub stop: bool,
}

#[derive(Clone, Debug)]
pub struct Checkpoints {
    pub(crate) dir: PathBuf,
}

impl Checkpoints {
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    fn list(&self) -> Result<Vec<Save>> {
        Ok(files::list(&self.dir)?.iter().filter_map(|name| Save::parse(name)).collect())
    }

    pub fn path(&self, number: Number, rank: u32, world_size: u32) -> PathBuf {
        self.dir.join(Save { number, rank, world_size }.name())
    }

    /// The newest save that every rank has.
    pub fn newest(&self) -> Result<Option<Number>> {
        Ok(newest_whole(&self.list()?).map(|(number, _)| number))
    }

    /// The file that a rank resumes from.
    pub fn to_restore(&self, rank: u32, world_size: u32) -> Result<Option<PathBuf>> {
        let saves = self.list()?;
        match newest_whole(&saves) {
            None => Ok(None),
            Some((_, saved_by)) if saved_by != world_size => Err(err!(
                "the checkpoint in {} is of {saved_by} ranks, and this job has {world_size}; give it as many",
                self.dir.display()
            )),
            Some((whole, _)) => Ok(own(&saves, whole, rank).map(|save| self.dir.join(save.name()))),
        }
    }

    /// Removes the rank's saves that a newer one, which every rank has, has made useless.
    pub fn prune(&self, rank: u32) -> Result<()> {
        let saves = self.list()?;
        let kept = newest_whole(&saves).and_then(|(whole, _)| own(&saves, whole, rank));
        let Some(kept) = kept else { return Ok(()) };
        let mut old =
            saves.iter().filter(|save| save.rank == rank && save.number < kept.number).peekable();
        if old.peek().is_some() {
            // The new name must be on disk before the old one leaves it.
            files::sync_dir(&self.dir);
        }
        for save in old {
            failpoint::step();
            let _ = fs::remove_file(self.dir.join(save.name()));
        }
        Ok(())
    }

    /// Frees the space of the saves that earlier attempts were killed in.
    pub fn remove_torn_saves(&self, attempt: u32) {
        files::remove_pending(&self.dir, |name| {
            Save::parse(name).is_some_and(|save| save.number.0 < attempt)
        });
    }

    pub fn vote_path(&self, attempt: u32, Vote { round, rank, calls, stop }: Vote) -> PathBuf {
        self.dir.join(format!("vote.{attempt}.{round}.{rank}.{calls}.{stop}"))
    }

    /// The attempt's votes, of all rounds.
    pub fn votes(&self, attempt: u32) -> Result<Vec<Vote>> {
        let prefix = format!("vote.{attempt}.");
        let parse = |name: &String| {
            let mut fields = name.strip_prefix(&prefix)?.split('.');
            let (round, rank) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
            let (calls, stop) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
            Some(Vote { round, rank, calls, stop })
        };
        Ok(files::list(&self.dir)?.iter().filter_map(parse).collect())
    }

    pub fn decision_path(&self, attempt: u32, round: u64) -> PathBuf {
        self.dir.join(format!("decision.{attempt}.{round}.json"))
    }

    /// Lets the other ranks' later saves count without this rank's.
    pub fn mark_finished(&self, attempt: u32, rank: u32, world_size: u32) -> Result<()> {
        files::touch(&self.path((attempt, FINISHED), rank, world_size))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What each of two ranks resumes from, given the saves as (attempt, count, rank).
    fn resumed(saves: &[(u32, u64, u32)]) -> [Option<Number>; 2] {
        let save = |&(attempt, count, rank)| Save { number: (attempt, count), rank, world_size: 2 };
        let saves: Vec<Save> = saves.iter().map(save).collect();
        [0, 1].map(|rank| Some(own(&saves, newest_whole(&saves)?.0, rank)?.number))
    }

    #[test]
    fn ranks_resume_from_the_newest_save_that_all_have() {
        assert_eq!(resumed(&[(1, 1, 0)]), [None; 2]);
        assert_eq!(resumed(&[(1, 1, 0), (1, 1, 1), (1, 2, 0)]), [Some((1, 1)); 2]);
        assert_eq!(resumed(&[(1, 1, 0), (1, 1, 1), (1, 2, 0), (2, 2, 1)]), [Some((1, 1)); 2]);
        assert_eq!(resumed(&[(1, 9, 0), (1, 9, 1), (2, 1, 0), (2, 1, 1)]), [Some((2, 1)); 2]);
    }

    #[test]
    fn a_finished_rank_neither_holds_others_back_nor_runs_ahead() {
        assert_eq!(
            resumed(&[(1, 1, 0), (1, FINISHED, 0), (1, 5, 1)]),
            [Some((1, 1)), Some((1, 5))]
        );
        assert_eq!(
            resumed(&[(1, 1, 0), (1, 2, 0), (1, FINISHED, 0), (1, 1, 1)]),
            [Some((1, 1)); 2]
        );
    }
}
