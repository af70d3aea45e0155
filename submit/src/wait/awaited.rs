//! One job of a wait. A local one is checked in its folder, and remote ones in one request for all.

use std::{collections::VecDeque, io::Read, ops::Range, time::Instant};

use sendoff_job::{Encoded, threads::contain};
use sendoff_store::{Error, IoContext, Result, SentError};

use super::remaining::{ItemResult, Remaining, WaitGoal};
use crate::{
    job_ref::JobRef,
    ssh::{
        connection::Lease,
        forward::{AgentClient, forward},
        open_jobs::{self, JobAddress},
        wire::AgentReply,
    },
};

/// The agent adds no more results to a reply that has this many bytes.
const REPLY_BYTES: usize = 4 << 20;
/// A smaller result counts as this large, since it may be a file to open.
const MIN_RESULT_BYTES: usize = 16 << 10;

pub(super) struct AwaitedJob {
    /// The number by which its wait knows the job.
    pub key: usize,
    pub job: JobRef,
    /// A job that seemed finished and gave no result is not checked again before this time.
    pub retry_at: Option<Instant>,
    remaining: Remaining,
    results: VecDeque<ItemResult>,
    /// This error stands in for every result that remains.
    error: Option<Error>,
    /// While this lives, the agent knows that the job is waited for.
    lease: Option<Lease>,
}

impl AwaitedJob {
    pub fn new(key: usize, job: &JobRef, items: Range<u64>, goal: WaitGoal) -> Self {
        let remaining = Remaining { goal, unfinished: vec![items], readable: VecDeque::new() };
        let (retry_at, results, error, lease) = Default::default();
        Self { key, job: job.clone(), retry_at, remaining, results, error, lease }
    }

    pub fn is_done(&self) -> bool {
        self.results.is_empty() && self.remaining.is_done()
    }

    /// Whether `next_result` has something to give or to read.
    pub fn is_ready(&self) -> bool {
        let is_readable =
            matches!(self.job, JobRef::Local(_)) && !self.remaining.readable.is_empty();
        is_readable || !self.results.is_empty() || self.error.is_some()
    }

    /// A local result is read here, in the thread that waits, so that a large one delays no other.
    pub fn next_result(&mut self) -> Option<ItemResult> {
        if self.results.is_empty() {
            match (&self.error, &self.job) {
                (Some(error), _) => {
                    return Some((self.remaining.give_up_next()?, Err(error.clone())));
                }
                (None, JobRef::Local(job)) => self.results = self.remaining.read(job).into(),
                (None, JobRef::Remote(_)) => {}
            }
        }
        self.results.pop_front().inspect(|_| self.retry_at = None)
    }

    /// Finds the finished items, if the job is a local one.
    pub fn scan(&mut self) {
        if let JobRef::Local(job) = &self.job {
            self.error = contain(|| self.remaining.scan(job)).flatten().err();
        }
    }
}

/// Asks one agent about all of these jobs, and returns whether it had more than fitted in its reply.
pub(super) fn ask_agent(jobs: &mut [&mut AwaitedJob]) -> bool {
    let (mut agent, mut questions) = (None, Vec::new());
    for AwaitedJob { job, lease, remaining, .. } in jobs.iter_mut().map(|awaited| &mut **awaited) {
        let JobRef::Remote(job) = job else { continue };
        let lease = lease.get_or_insert_with(|| job.agent.connection.lease());
        questions.push((job.address.clone(), lease.number, remaining.clone()));
        agent.get_or_insert_with(|| job.agent.clone());
    }
    let Some(agent) = agent else { return false };
    let answers = contain(|| agent.check(questions)).flatten();
    let (answers, is_full) =
        answers.unwrap_or_else(|error| (vec![Err(error.into()); jobs.len()], false));
    for (awaited, answer) in jobs.iter_mut().zip(answers) {
        match answer {
            Ok(None) => {}
            Ok(Some((remaining, results))) => {
                let received = |result: AgentReply| Ok(Encoded::Bytes(result?.into_vec()));
                awaited.results.extend(results.into_iter().map(|(at, sent)| (at, received(sent))));
                awaited.remaining = remaining;
            }
            Err(error) => awaited.error = Some(error.into()),
        }
    }
    is_full
}

/// A job, the lease of the wait for it, and what is awaited.
type WaitQuestion = (JobAddress, u64, Remaining);
/// What is awaited now, and the results that were read. It is `None` if nothing has changed.
type WaitAnswer = Option<(Remaining, Vec<(u64, AgentReply)>)>;

forward! {
    OPERATIONS: AgentClient as () =>
    fn check(questions: Vec<WaitQuestion>) -> (Vec<Result<WaitAnswer, SentError>>, bool) [Files, Rerun] {
        let mut room = REPLY_BYTES;
        let answer = |question| Ok(contain(|| answer(question, &mut room))??);
        Ok((questions.into_iter().map(answer).collect(), room == 0))
    }
}

/// Results take up `room`, and wait for a later reply once there is none. States always fit.
fn answer((address, lease, before): WaitQuestion, room: &mut usize) -> Result<WaitAnswer> {
    let mut unlimited = usize::MAX;
    let room = if matches!(before.goal, WaitGoal::State(_)) { &mut unlimited } else { room };
    if *room == 0 {
        return Ok(None);
    }
    let (job, mut remaining, mut results) = (open_jobs::get(&address)?, before.clone(), Vec::new());
    remaining.scan(&job)?;
    while *room > 0 && !remaining.readable.is_empty() {
        for (item, result) in remaining.read(&job) {
            let bytes = result.and_then(into_bytes);
            *room = room.saturating_sub(bytes.as_ref().map_or(0, Vec::len).max(MIN_RESULT_BYTES));
            results.push((item, bytes.map(Into::into).map_err(Into::into)));
        }
    }
    if !remaining.unfinished.is_empty() {
        open_jobs::begin_waiting(lease, &job);
    }
    Ok((remaining != before).then_some((remaining, results)))
}

pub(super) fn into_bytes(encoded: Encoded) -> Result<Vec<u8>> {
    match encoded {
        Encoded::Bytes(bytes) => Ok(bytes),
        Encoded::File(mut file) => {
            let mut bytes = Vec::new();
            file.body.read_to_end(&mut bytes).doing("read", &file.path).map(|_| bytes)
        }
    }
}
