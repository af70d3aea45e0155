//! How ranks agree on the `checkpoint` call at which all of them save.
//!
//! In a *round*, each rank's ticker thread votes with the number of calls that the rank has entered,
//! and holds it at the next. The ranks then save at the first call that none had entered. A thread
//! votes, and not the task, because the task may be waiting in a collective for a rank that is held.

use std::{
    collections::{HashSet, VecDeque},
    fs,
    path::PathBuf,
    sync::{Condvar, Mutex, PoisonError},
    thread::sleep,
    time::{Duration, Instant},
};

use sendoff_store::{
    Result,
    checkpoints::Checkpoints,
    files, lock,
    unit::{Attempt, Unit},
};
use serde::{Deserialize, Serialize};

use super::shared::Duty;
use crate::role::say;

/// How long a rank waits for the others' votes, and then for their saves.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long a rank that is too far behind to be in lockstep gets to reach the agreed call.
const CATCH_UP: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(20);
/// The round of a finished rank's vote, which counts in all that follow.
const EVERY_ROUND: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Vote {
    round: u64,
    rank: u32,
    calls: u64,
    stop: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Decision {
    /// `None` if a rank did not vote: saves at different steps would be worse than none.
    call: Option<u64>,
    stop: bool,
}

struct Target {
    call: u64,
    duty: Duty,
    at_the_latest: Option<Instant>,
}

#[derive(Default)]
struct Progress {
    calls: u64,
    is_held: bool,
    targets: VecDeque<Target>,
    rounds: u64,
    calls_at_last_vote: u64,
    /// A stop has been decided, so there are no more rounds.
    is_stopping: bool,
    has_stopped: bool,
}

pub(super) struct Lockstep {
    checkpoints: Checkpoints,
    attempt: u32,
    rank: u32,
    world_size: u32,
    progress: Mutex<Progress>,
    decided: Condvar,
}

impl Lockstep {
    pub fn new(unit: Unit, attempt: &Attempt, rank: u32) -> Self {
        let (checkpoints, world_size) = (unit.checkpoints(attempt.generation), attempt.world_size);
        Self {
            checkpoints,
            attempt: attempt.number,
            rank,
            world_size,
            progress: Default::default(),
            decided: Condvar::new(),
        }
    }

    /// Counts a call of `checkpoint`, and says what it must do.
    pub fn enter(&self) -> Duty {
        let waited = self.decided.wait_while(lock(&self.progress), |progress| progress.is_held);
        let mut progress = waited.unwrap_or_else(PoisonError::into_inner);
        progress.calls += 1;
        let mut duty = Duty { save: false, stop: progress.has_stopped };
        while let Some(target) = progress.targets.front()
            && (progress.calls >= target.call
                || target.at_the_latest.is_some_and(|at| at <= Instant::now()))
        {
            duty =
                Duty { save: duty.save || target.duty.save, stop: duty.stop || target.duty.stop };
            progress.targets.pop_front();
        }
        progress.has_stopped = duty.stop;
        duty
    }

    /// Takes part in a round if one is needed or has been opened, and says whether it did.
    pub fn tick(&self, is_due: bool, stop: bool) -> bool {
        let progress = lock(&self.progress);
        let round = progress.rounds + 1;
        let wants_save =
            is_due && progress.targets.is_empty() && progress.calls > progress.calls_at_last_vote;
        if progress.is_stopping {
            return false;
        }
        drop(progress);
        let is_open = || {
            files::list(self.checkpoints.dir())
                .is_ok_and(|names| self.votes(&names, round).next().is_some())
        };
        if !(stop || wants_save || is_open()) {
            return false;
        }

        let mut progress = lock(&self.progress);
        (progress.is_held, progress.rounds, progress.calls_at_last_vote) =
            (true, round, progress.calls);
        let vote = Vote { round, rank: self.rank, calls: progress.calls, stop };
        drop(progress);
        let decision = self.decide(vote).unwrap_or_else(|error| {
            // The others may save without this rank, and then no later save would match theirs.
            say(format_args!(
                "the ranks could not agree on a checkpoint, so this one stops: {error}"
            ));
            Decision { call: None, stop: true }
        });

        let mut progress = lock(&self.progress);
        let call = decision.call.unwrap_or(0);
        let is_far_behind = call.saturating_sub(vote.calls) > 2 * u64::from(self.world_size);
        let at_the_latest = is_far_behind.then(|| Instant::now() + CATCH_UP);
        let duty = Duty { save: decision.call.is_some(), stop: decision.stop };
        progress.targets.push_back(Target { call, duty, at_the_latest });
        (progress.is_held, progress.is_stopping) = (false, decision.stop);
        self.decided.notify_all();
        true
    }

    /// Keeps the others from saving at a call that this rank has passed without a save.
    pub fn retire(&self) -> Result<()> {
        let calls = lock(&self.progress).calls;
        files::touch(&self.path(Vote { round: EVERY_ROUND, rank: self.rank, calls, stop: false }))
    }

    fn path(&self, vote: Vote) -> PathBuf {
        let Vote { round, rank, calls, stop } = vote;
        self.checkpoints.dir().join(format!("vote.{}.{round}.{rank}.{calls}.{stop}", self.attempt))
    }

    fn decision_path(&self, round: u64) -> PathBuf {
        self.checkpoints.dir().join(format!("decision.{}.{round}.json", self.attempt))
    }

    fn votes<'a>(&self, names: &'a [String], round: u64) -> impl Iterator<Item = Vote> + use<'a> {
        let prefix = format!("vote.{}.{round}.", self.attempt);
        names.iter().filter_map(move |name| {
            let mut fields = name.strip_prefix(&prefix)?.split('.');
            let (rank, calls) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
            Some(Vote { round, rank, calls, stop: fields.next()?.parse().ok()? })
        })
    }

    /// Votes, and returns the one decision that every rank follows.
    fn decide(&self, vote: Vote) -> Result<Decision> {
        files::touch(&self.path(vote))?;
        let (path, began) = (self.decision_path(vote.round), Instant::now());
        loop {
            let names = files::list(self.checkpoints.dir())?;
            if let Some(decision) = files::read_json::<Decision>(&path)? {
                if self.rank == 0 && decision.call.is_some() {
                    // Every rank has voted in this round, so none needs the last one.
                    self.votes(&names, vote.round - 1)
                        .for_each(|old| drop(fs::remove_file(self.path(old))));
                    let _ = fs::remove_file(self.decision_path(vote.round - 1));
                }
                return Ok(decision);
            }
            let mut votes: Vec<Vote> = self.votes(&names, vote.round).collect();
            let mut heard: HashSet<u32> = votes.iter().map(|vote| vote.rank).collect();
            votes.extend(self.votes(&names, EVERY_ROUND).filter(|vote| heard.insert(vote.rank)));
            let are_all_heard = heard.len() >= self.world_size as usize;
            if are_all_heard || began.elapsed() >= PATIENCE {
                let call = votes
                    .iter()
                    .map(|vote| vote.calls.saturating_add(1))
                    .max()
                    .filter(|_| are_all_heard);
                files::claim_json(
                    &path,
                    &Decision { call, stop: votes.iter().any(|vote| vote.stop) },
                )?;
            } else {
                sleep(POLL);
            }
        }
    }

    /// Waits, though not for long, until every rank has made this save.
    pub fn await_save(&self, count: u64) {
        let began = Instant::now();
        let is_missing =
            || self.checkpoints.newest().is_ok_and(|newest| newest < Some((self.attempt, count)));
        while count > 0 && is_missing() && began.elapsed() < PATIENCE {
            sleep(POLL);
        }
    }
}
