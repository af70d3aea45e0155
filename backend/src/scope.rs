//! What the schedulers do alike with many jobs: one call serves one owner's jobs on one cluster.

use std::collections::BTreeMap;

use sendoff_options::BackendColumn;
use sendoff_store::{Result, err};

use crate::{Control, Queued, Report, Settings};

/// Whose jobs, on which cluster or in which instance.
pub(crate) type Scope<'a> = (u32, Option<&'a str>);

/// Past this many, what was learnt about single jobs is forgotten.
pub(crate) const MAX_REMEMBERED: usize = 200_000;

/// Each scope's jobs, after their positions in `jobs`.
pub(crate) fn split(jobs: &[Queued]) -> BTreeMap<Scope<'_>, (Vec<usize>, Vec<&Queued>)> {
    let mut scopes = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    for (at, job) in jobs.iter().enumerate() {
        scopes.entry((job.owner, job.id.cluster.as_deref())).or_default().extend([(at, job)]);
    }
    scopes
}

/// A report for each job. `ask` gets a scope, its jobs, and how many scopes there are.
///
/// One cluster that is out of reach must not hide what became of the jobs on another, so this fails
/// only if all do.
pub(crate) fn query(
    jobs: &[Queued],
    mut ask: impl FnMut(Scope, &[&Queued], usize) -> Result<Vec<Report>>,
) -> Result<Vec<Report>> {
    let (mut reports, mut failures) = (vec![Report::Unseen; jobs.len()], Vec::new());
    let scopes = split(jobs);
    for (&scope, (positions, own)) in &scopes {
        match ask(scope, own, scopes.len()) {
            Ok(own) => positions.iter().zip(own).for_each(|(&at, report)| reports[at] = report),
            Err(error) => failures.push(error),
        }
    }
    let is_all_unknown = failures.len() == scopes.len();
    match failures.pop() {
        Some(error) if is_all_unknown => return Err(error),
        Some(error) => sendoff_store::warn!("keeping the last known states: {error}"),
        None => {}
    }
    Ok(reports)
}

/// Refuses a control that suits none of `jobs`, unless there are none.
pub(crate) fn refuse_unsuited(
    scheduler: &str,
    jobs: &[Queued],
    control: &Control,
    any_waits: bool,
    any_runs: bool,
) -> Result<()> {
    let Some(job) = jobs.first() else { return Ok(()) };
    let why = match control {
        Control::Signal(_) if !any_runs => "is not running, so it cannot be signalled",
        Control::Hold | Control::Update(_) if !any_waits => {
            "has started or ended; only a job that waits can be held or updated"
        }
        _ => return Ok(()),
    };
    Err(err!(Refused, "{scheduler}'s job {} {why}", job.id))
}

/// Refuses an update of an option that the scheduler cannot change in a queued job.
pub(crate) fn refuse_fixed(column: BackendColumn, changes: &Settings) -> Result<()> {
    let scheduler = column.title();
    match column.not_updatable(changes).join(", ") {
        fixed if fixed.is_empty() => Ok(()),
        fixed if fixed == "hold" => Err(err!("hold is no update; use hold or release")),
        fixed => Err(err!(
            "{fixed} cannot change in a queued {scheduler} job; cancel it, and restart it with that option"
        )),
    }
}
