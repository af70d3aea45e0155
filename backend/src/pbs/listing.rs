//! Reading the states of jobs. Given several ids, PBS's JSON holds only the first, so this reads its text.

use std::{
    collections::{BTreeSet, HashMap},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use sendoff_store::Result;

use super::client::{Attributes, CLIENT, objects};
use crate::{
    End, HELD_BY_USER, Phase, Status,
    qsub::{Listing, Row},
    slurm::words::BEGIN_TIME,
};

/// The substate of a job that was deleted.
const TERMINATED: &str = "91";

/// The name of a job that stays in the queue only for those that wait for it.
pub(super) const PLACEHOLDER: &str = "sendoff-placeholder";

static HAS_NO_HISTORY: AtomicBool = AtomicBool::new(false);

/// It is true until a listing has shown otherwise.
pub(super) fn has_history() -> bool {
    !HAS_NO_HISTORY.load(SeqCst)
}

/// The array `13[].server` of the element `13[4].server`.
pub(super) fn array_of(id: &str) -> Option<String> {
    let ((number, rest), _) = id.split_once('[').zip(id.find("[]").is_none().then_some(()))?;
    Some(format!("{number}[]{}", rest.split_once(']')?.1))
}

/// The text for these jobs and whole arrays, with ended ones if the site keeps them.
pub(super) fn show(ids: &[impl AsRef<str>]) -> Result<String> {
    // Without -E, qstat connects once for each id.
    let call = |option| CLIENT.call_on("qstat", &["-E", option], ids, "show the jobs");
    if has_history() {
        match call("-xtfw") {
            Err(why) if why.to_string().contains("not configured to maintain job history") => {
                HAS_NO_HISTORY.store(true, SeqCst)
            }
            shown => return shown,
        }
    }
    call("-tfw")
}

pub(super) fn list(ids: &[&str]) -> Result<Listing> {
    let wholes = BTreeSet::from_iter(ids.iter().map(|id| array_of(id).unwrap_or((*id).into())));
    let text = show(&Vec::from_iter(wholes))?;
    let jobs = objects(&text);
    let mut parents = BTreeSet::from_iter(jobs.iter().flat_map(|(_, job)| awaited(job)));
    jobs.iter().for_each(|(id, _)| _ = parents.remove(id));
    let of_parents = show(&Vec::from_iter(parents))?;
    Ok(parse(&jobs, &[objects(&of_parents), jobs.clone()].concat()))
}

/// The jobs that this one is held for.
fn awaited<'a>(job: &Attributes<'a>) -> impl Iterator<Item = &'a str> + use<'a> {
    linked(job, "afterany:")
}

/// Whether no job has to wait for this one.
pub(super) fn is_over(job: &Attributes) -> bool {
    job.get("job_state") == Some(&"F") || job.get("Job_Name") == Some(&PLACEHOLDER)
}

/// The jobs in one of its lists of dependencies, while it is held for others.
pub(super) fn linked<'a>(
    job: &Attributes<'a>,
    kind: &'static str,
) -> impl Iterator<Item = &'a str> + use<'a> {
    let is_held = job.get("Hold_Types").is_some_and(|types| types.contains('s'))
        && job.get("job_state") == Some(&"H");
    let lists =
        job.get("depend").copied().filter(|_| is_held).into_iter().flat_map(|all| all.split(','));
    lists
        .filter_map(move |list| list.strip_prefix(kind))
        .flat_map(|list| list.split(':'))
        .filter_map(|id| id.split('@').next())
}

fn parse(jobs: &[(&str, Attributes)], parents: &[(&str, Attributes)]) -> Listing {
    let (by_id, parents): (HashMap<_, _>, HashMap<_, _>) = (
        jobs.iter().map(|(id, job)| (*id, job)).collect(),
        parents.iter().map(|(id, job)| (*id, job)).collect(),
    );
    let has_ended = |id: &str| parents.get(id).is_none_or(|job| is_over(job));
    let row = |(id, job): &(&str, Attributes)| {
        let whole = array_of(id).and_then(|array| by_id.get(&*array).copied()).unwrap_or(job);
        // A job that is deleted before it has started never releases those that depend on it.
        let is_orphaned = awaited(whole).next().is_some() && awaited(whole).all(has_ended);
        (
            (*id).to_owned(),
            Row {
                name: job.get("Job_Name").copied().unwrap_or_default().into(),
                status: status(job, whole, is_orphaned),
            },
        )
    };
    // An ended element of which PBS has no record is shown with its array's attributes, and as a success.
    let is_made_up = |id: &str, job: &Attributes| {
        let has_ended = job.get("job_state").is_some_and(|state| ["X", "F"].contains(state));
        has_ended && array_of(id).is_some() && !job.contains_key("run_count")
    };
    jobs.iter().filter(|(id, job)| !is_made_up(id, job)).map(row).collect()
}

/// `whole` is the job's array, or the job itself.
fn status(job: &Attributes, whole: &Attributes, is_orphaned: bool) -> Status {
    let get = |job: &Attributes<'_>, name| job.get(name).copied().unwrap_or_default().to_owned();
    let (state, holds, comment) =
        (get(job, "job_state"), get(whole, "Hold_Types"), get(whole, "comment"));
    let is_behind_others = holds.contains('s') && whole.contains_key("depend");
    let is_held = holds.contains(['u', 'o', 'p']) || holds.contains('s') && !is_behind_others;
    let (phase, reason) = match &*state {
        "F" | "X" => (Phase::Ended(end(job, whole)), job.get("comment").map(|it| it.to_string())),
        "Q" | "H" | "W" | "T" if is_orphaned => {
            (Phase::Ended(End::Requeued { hold: is_held }), None)
        }
        "Q" | "H" | "W" | "T" if is_held => (
            Phase::Held,
            Some(if holds.contains('u') { HELD_BY_USER } else { "JobHeldAdmin" }.into()),
        ),
        "Q" | "H" | "W" | "T" if is_behind_others => (Phase::Pending, Some("Dependency".into())),
        "W" => (Phase::Pending, Some(BEGIN_TIME.into())),
        "Q" if comment.starts_with("Can Never Run") => {
            (Phase::Ended(End::NeverStarted), Some(comment))
        }
        "Q" | "H" | "T" => {
            (Phase::Pending, Some(comment).filter(|it| it.starts_with("Not Running")))
        }
        "S" | "U" => (Phase::Suspended, None),
        _ => (Phase::Active, None),
    };
    Status { phase, state, reason, restarts: None }
}

/// Whether the scheduler has deleted the job to make room, if anyone has deleted it.
pub(super) fn was_deleted_by_scheduler(job: &Attributes) -> Option<bool> {
    Some(job.get("comment")?.rsplit_once("terminated by ")?.1.starts_with("Scheduler@"))
}

fn end(job: &Attributes, whole: &Attributes) -> End {
    // A deleted job that exits with 0 shows that code, and so may an element that never ran.
    match (
        was_deleted_by_scheduler(job),
        job.get("Exit_status").and_then(|code| code.parse::<i32>().ok()),
    ) {
        (Some(true), _) => End::Preempted,
        (Some(false), _) => End::Cancelled,
        _ if job.get("substate") == Some(&TERMINATED)
            || whole.get("substate") == Some(&TERMINATED) =>
        {
            End::Cancelled
        }
        // PBS ends a job at once if it depends on one that it has just forgotten.
        _ if whole.contains_key("depend") && !whole.contains_key("stime") => {
            End::Requeued { hold: false }
        }
        (_, Some(-29)) => End::TimedOut,
        (_, Some(-27 | -26)) => End::OutOfMemory,
        (_, Some(-2 | -1)) => End::NeverStarted,
        (_, Some(..0)) => End::NodeFailure,
        (_, Some(code @ 256..)) => End::Exited(code - 128),
        (_, Some(code)) => End::Exited(code),
        (_, None) => End::Cancelled,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recorded_listing_gives_each_state() {
        let jobs = objects(include_str!("recorded/qstat.out"));
        let mut rows = Vec::from_iter(
            parse(&jobs, &jobs)
                .into_iter()
                .map(|(id, row)| format!("{id} {} {:?}", row.name, row.status.phase)),
        );
        rows.sort();
        assert_eq!(rows, include_str!("recorded/qstat.txt").lines().collect::<Vec<_>>());
    }

    #[test]
    fn an_element_has_an_array() {
        assert_eq!(
            ["13[4].a.b", "13[].a", "13.a"].map(array_of),
            [Some("13[].a.b".into()), None, None]
        );
    }
}
