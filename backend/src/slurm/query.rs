//! Asking about many jobs at a pace that spares the controller.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use nix::unistd::geteuid;
use sendoff_store::Result;

use super::{
    client::{self, DEADLINE, SEPARATOR},
    listing::{Listing, SACCT_FIELDS, SQUEUE_FIELDS},
    parse::Id,
};
use crate::{Phase, Queued, Report, Status, command};

/// Each routine command is followed by this much quiet: 12 commands a minute.
pub(super) const PACE: Duration = Duration::from_secs(5);
/// Their ids must fit in one argument.
const MAX_ACCOUNTED: usize = 10_000;
/// How long accounting may fail before a job that only it could know counts as gone.
const ACCOUNTING_PATIENCE: Duration = Duration::from_secs(120);
const MAX_REMEMBERED: usize = 200_000;

/// Whose jobs, on which cluster.
pub(super) type Scope<'a> = (u32, Option<&'a str>);

/// The positions in `jobs` that each squeue must answer for.
pub(super) fn by_scope(jobs: &[Queued]) -> BTreeMap<Scope<'_>, Vec<usize>> {
    let mut scopes = BTreeMap::<_, Vec<_>>::new();
    for (at, job) in jobs.iter().enumerate() {
        scopes.entry((job.owner, job.id.cluster.as_deref())).or_default().push(at);
    }
    scopes
}

pub(super) fn list((owner, cluster): Scope) -> Result<Listing> {
    let squeue = |filter: Option<String>| {
        client::call(client::squeue(cluster, &SQUEUE_FIELDS)?.args(filter), "list its jobs")
    };
    let own = owner == geteuid().as_raw();
    let mut output = squeue(Some(if own { "--me".into() } else { format!("--user={owner}") }))?;
    // For a uid that this host has no name for, squeue lists nothing and exits 0.
    if output.stderr.contains("Invalid user") {
        output = squeue(None)?;
    }
    Ok(Listing::from_squeue(&output.stdout))
}

#[derive(Default)]
pub(super) struct Cache(HashMap<(u32, Option<String>), Known>);

#[derive(Default)]
struct Known {
    /// The last answer, or failure, and when the next command is due.
    listing: Option<(Result<Listing>, Instant)>,
    /// What accounting said of jobs that the controller has forgotten.
    ended: HashMap<(Id, Arc<Path>), Status>,
    accounting_is_off: bool,
    accounting_fails_since: Option<Instant>,
}

impl Cache {
    pub fn drop_listings(&mut self) {
        self.0.values_mut().for_each(|known| known.listing = None);
    }

    pub fn query(&mut self, jobs: &[Queued], fresh: bool) -> Result<Vec<Report>> {
        let mut reports = vec![Report::Unseen; jobs.len()];
        let scopes = by_scope(jobs);
        let pace = PACE * u32::try_from(scopes.len()).unwrap_or(u32::MAX);
        for (scope @ (owner, cluster), positions) in scopes {
            let known = self.0.entry((owner, cluster.map(Into::into))).or_default();
            let now = Instant::now();
            let cached = known.listing.take().filter(|&(_, due)| !fresh && now < due);
            let just_asked = cached.is_none();
            let (listing, due) =
                known.listing.insert(cached.unwrap_or_else(|| (list(scope), now + pace)));
            let listing = listing.as_ref().map_err(Clone::clone)?;

            let mut missing = Vec::new();
            for at in positions {
                let Queued { id, script, .. } = &jobs[at];
                let Some(id) = Id::parse(&id.id) else {
                    reports[at] = Report::Gone;
                    continue;
                };
                match listing.status(id, script).or_else(|| known.ended.get(&(id, script.clone())))
                {
                    Some(status) => reports[at] = Report::Known(status.clone()),
                    None if just_asked => missing.push((at, id)),
                    None => {}
                }
            }

            let mut accounts = Listing::default();
            if !missing.is_empty() && !known.accounting_is_off {
                *due += pace;
                let ids: BTreeSet<u32> = missing.iter().map(|(_, id)| id.job).collect();
                let last_asked = ids.iter().take(MAX_ACCOUNTED).next_back().copied();
                match account(cluster, ids, &mut known.accounting_is_off) {
                    Some(answer) => {
                        (accounts, known.accounting_fails_since) = (answer, None);
                        missing.retain(|(_, id)| Some(id.job) <= last_asked);
                    }
                    None if known.accounting_is_off => {}
                    None => {
                        let since = known.accounting_fails_since.get_or_insert(now);
                        if since.elapsed() < ACCOUNTING_PATIENCE {
                            missing.clear();
                        }
                    }
                }
            }
            if known.ended.len() > MAX_REMEMBERED {
                known.ended.clear();
            }
            for (at, id) in missing {
                let script = &jobs[at].script;
                // Accounting lags, and may call a job running for ever.
                let ended = accounts
                    .status(id, script)
                    .filter(|status| matches!(status.phase, Phase::Ended(_)));
                known.ended.extend(ended.map(|status| ((id, script.clone()), status.clone())));
                reports[at] = ended.cloned().map_or(Report::Gone, Report::Known);
            }
        }
        Ok(reports)
    }
}

fn account(cluster: Option<&str>, ids: BTreeSet<u32>, is_off: &mut bool) -> Option<Listing> {
    let ids: Vec<String> = ids.iter().take(MAX_ACCOUNTED).map(u32::to_string).collect();
    let mut sacct = client::tool("sacct", cluster).inspect_err(|_| *is_off = true).ok()?;
    sacct.args(["--noheader", "--parsable2", &format!("--delimiter={SEPARATOR}")]);
    sacct.args([format!("--format={SACCT_FIELDS}"), format!("--jobs={}", ids.join(","))]);
    let output = command::run(&mut sacct, DEADLINE).ok()?;
    *is_off = output.stderr.contains("accounting storage is disabled");
    output.succeeded().then(|| Listing::from_sacct(&output.stdout))
}
