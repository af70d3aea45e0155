//! A wait whose results are counted, and decoded as an `R`.

use std::{
    marker::PhantomData,
    task::{Context, Poll},
    time::Duration,
};

use sendoff_job::{Encoded, value};
use sendoff_store::Result;
use serde::de::DeserializeOwned;

use super::{
    engine::Wait,
    remaining::{ItemResult, WaitGoal},
};
use crate::job_ref::JobRef;

pub(crate) struct ResultWait<R> {
    wait: Wait,
    /// Each job with its one item, or with `None` for all of them.
    jobs: Vec<(JobRef, Option<u64>)>,
    /// This many results have not been given out yet.
    pub left: usize,
    result: PhantomData<fn() -> R>,
}

impl<R: DeserializeOwned> ResultWait<R> {
    /// A result comes with its job's position in `jobs`, or for a whole job with its item's index.
    pub fn new(jobs: Vec<(JobRef, Option<u64>)>, goal: WaitGoal) -> Self {
        let (mut wait, mut left) = (Wait::default(), 0);
        for (position, (job, item)) in jobs.iter().enumerate() {
            left += item.map_or(job.spec().len as usize, |_| 1);
            wait.add(position, job, *item, goal);
        }
        Self { wait, jobs, left, result: PhantomData }
    }

    /// Waits for what one rank of one item has returned.
    pub fn one(job: &JobRef, item: u64, rank: u32) -> Result<R> {
        Self::new(vec![(job.clone(), Some(item))], WaitGoal::Results { rank }).next_blocking().1
    }

    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<(usize, Result<R>)>> {
        match self.left {
            0 => Poll::Ready(None),
            _ => self.wait.poll_next(context).map(|next| Some(self.decode(next))),
        }
    }

    pub fn next(&mut self) -> Option<(usize, Result<R>)> {
        (self.left > 0).then(|| self.next_blocking())
    }

    fn next_blocking(&mut self) -> (usize, Result<R>) {
        loop {
            if let Some(next) = self.wait.next(Duration::MAX) {
                return self.decode(next);
            }
        }
    }

    fn decode(&mut self, (position, (index, encoded)): (usize, ItemResult)) -> (usize, Result<R>) {
        let (job, item) = &self.jobs[position];
        let what = value::ValueName("result", job.id(Some(index)));
        let result = encoded.and_then(|encoded| match encoded {
            Encoded::Bytes(bytes) => value::decode(&job.spec().result, &bytes[..], &what),
            Encoded::File(file) => value::decode(&file.label, file.body, &what),
        });
        self.left -= 1;
        (item.map_or(index as usize, |_| position), result)
    }
}
