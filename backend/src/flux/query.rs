//! Asking about many jobs in one call for each instance.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use sendoff_store::Result;

use super::{
    client::{IDS_PER_CALL, Instance},
    eventlog,
    id::FluxId,
    listing::{self, FluxListing},
};
use crate::{
    End, Phase, Queued, Report, Status,
    scope::{self, MAX_REMEMBERED},
};

/// Flux answers from memory, in a module that the scheduler does not wait for.
pub(super) const PACE: Duration = Duration::from_secs(1);
/// A listing has the active jobs first and then those that ended last, and is cut this far past
/// the number asked about. An instance may remember a hundred thousand.
const SLACK: usize = 2_000;

pub(super) fn list(instance: &Instance, owner: u32, wanted: usize) -> Result<FluxListing> {
    let (user, count) = (format!("--user={owner}"), format!("--count={}", wanted + SLACK));
    let words = ["job", "list", "--states=active,inactive", &user, &count];
    listing::parse(&instance.call(words, "list its jobs")?)
}

/// The rows of those of `ids` that the instance knows, even if they are too new or too old to be listed.
pub(super) fn look_up(instance: &Instance, ids: &[FluxId]) -> Result<FluxListing> {
    let mut rows = FluxListing::new();
    for ids in ids.chunks(IDS_PER_CALL) {
        let call = |verb: &[&str], ids: &[FluxId]| {
            let verb = verb.iter().map(|word| word.to_string());
            instance.run(verb.chain(ids.iter().map(FluxId::to_string)))
        };
        let mut output = call(&["job", "list-ids"], ids)?;
        // It stops at the first id that it does not know, and does not say which that is.
        if !output.succeeded() {
            let sifted = call(&["jobs", "--no-header", "--format={id.dec}"], ids)?;
            let known: Vec<FluxId> =
                sifted.stdout.split_whitespace().filter_map(FluxId::parse).collect();
            let is_denial = |line: &&str| line.starts_with("JobID") && line.ends_with("unknown");
            if known.len() + sifted.stderr.lines().filter(is_denial).count() < ids.len() {
                return Err(instance.failure(&sifted, "show the jobs"));
            }
            if known.is_empty() {
                continue;
            }
            output = call(&["job", "list-ids"], &known)?;
        }
        rows.extend(listing::parse(&instance.answer(output, "show the jobs")?)?);
    }
    Ok(rows)
}

/// The rows of `ids` as of now, among others.
pub(super) fn rows_of(instance: &Instance, owner: u32, ids: &[FluxId]) -> Result<FluxListing> {
    let mut rows = list(instance, owner, ids.len())?;
    let missing: Vec<FluxId> = ids.iter().copied().filter(|id| !rows.contains_key(id)).collect();
    rows.extend(look_up(instance, &missing)?);
    Ok(rows)
}

#[derive(Default)]
pub(super) struct FluxCache(HashMap<(u32, Option<String>), CachedInstance>);

#[derive(Default)]
struct CachedInstance {
    /// The last answer, or failure, and when the next call is due.
    listing: Option<(Result<FluxListing>, Instant)>,
    /// How interrupted jobs ended, by their event logs.
    ends: HashMap<FluxId, End>,
}

impl FluxCache {
    pub fn drop_listings(&mut self) {
        self.0.values_mut().for_each(|known| known.listing = None);
    }

    pub fn query(&mut self, jobs: &[Queued], fresh: bool) -> Result<Vec<Report>> {
        scope::query(jobs, |(owner, cluster), jobs, _| {
            self.0.entry((owner, cluster.map(Into::into))).or_default().query(jobs, fresh)
        })
    }
}

impl CachedInstance {
    /// `jobs` share an owner and an instance, and are not none.
    fn query(&mut self, jobs: &[&Queued], fresh: bool) -> Result<Vec<Report>> {
        let cached = self.listing.take().filter(|(_, due)| !fresh && Instant::now() < *due);
        let just_asked = cached.is_none();
        let (listing, _) = self.listing.insert(cached.unwrap_or_else(|| {
            let instance = Instance::of(&jobs[0].id);
            let ids: Vec<FluxId> =
                jobs.iter().filter_map(|job| FluxId::parse(&job.id.id)).collect();
            let rows = rows_of(&instance, jobs[0].owner, &ids).or_else(|error| {
                if instance.has_ended() { Ok(FluxListing::new()) } else { Err(error) }
            });
            (rows, Instant::now() + PACE)
        }));
        let listing = listing.as_ref().map_err(Clone::clone)?;
        if self.ends.len() > MAX_REMEMBERED {
            self.ends.clear();
        }
        let report = |job: &&Queued| {
            let row = FluxId::parse(&job.id.id).and_then(|id| Some((id, listing.get(&id)?)));
            let Some((id, row)) = row.filter(|(_, row)| row.is_beside(&job.script)) else {
                return Ok(if just_asked { Report::Gone } else { Report::Unseen });
            };
            let status = row.status();
            use End::{NodeFailure, Preempted, Requeued, TimedOut};
            let Phase::Ended(first @ (TimedOut | Preempted | NodeFailure | Requeued { .. })) =
                status.phase
            else {
                return Ok(Report::Known(status));
            };
            // Such a job may get a successor, unless it was also cancelled.
            let end = match self.ends.get(&id) {
                Some(end) => *end,
                None => {
                    let words = ["job", "eventlog", "--format=json", &job.id.id];
                    let log = Instance::of(&job.id).call(words, "show the job's events")?;
                    *self.ends.entry(id).or_insert(eventlog::end(&log).unwrap_or(first))
                }
            };
            Ok(Report::Known(Status { phase: Phase::Ended(end), ..status }))
        };
        jobs.iter().map(report).collect()
    }
}
