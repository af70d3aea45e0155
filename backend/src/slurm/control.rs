//! Cancelling, holding, requeueing, signalling and updating jobs.
//!
//! Ids get reused, so each control starts from a fresh listing and touches only jobs that run our script.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    slice,
    thread::sleep,
    time::Duration,
};

use sendoff_options::{BackendColumn, whole_mib};
use sendoff_store::{ErrorKind, Result, bail, err};

use super::{
    client::{self, DEADLINE},
    listing::{JobRange, SlurmListing},
    options,
    parse::{SEPARATOR, SlurmId},
    query::{Commands, QuerySource},
    render,
};
use crate::{Control, Phase, Queued, Settings, Status, command, scope, scope::Scope};

/// Stretches in one call, which keeps its arguments far below the kernel's limit.
const BATCH: usize = 2_000;
/// The seconds before each look for a control's effect. The clusters of a federation need a moment.
const EFFECT_PAUSES: [u64; 3] = [0, 1, 2];
const HAS_STARTED: &str = "no longer pending";

pub(super) fn apply(jobs: &[Queued], control: &Control) -> Result<()> {
    let changes = match control {
        Control::Update(settings) => changes(settings)?,
        _ => Vec::new(),
    };
    let (mut any_waits, mut any_runs, mut suspended) = (false, false, None);
    for (scope @ (_, cluster), (_, own)) in scope::split(jobs) {
        let listing = Commands.list(scope)?;
        let targets = to_be_changed(&listing, &own, control);
        let mut live: Vec<(JobRange, Phase, &Path)> = Vec::new();
        for job in &own {
            let Some(id) = SlurmId::parse(&job.id.id) else { continue };
            for (mut stretch, status) in listing.members(id, &job.script) {
                if matches!(control, Control::Cancel) && id.index.is_none() {
                    stretch.elements = None;
                }
                // scancel would try to signal it for minutes, and a requeue would kill it unsaved.
                if status.state == "SUSPENDED"
                    && matches!(control, Control::Signal(_) | Control::Requeue { .. })
                {
                    suspended = Some(&job.id.id);
                } else if !matches!(status.phase, Phase::Ended(_)) {
                    live.push((stretch, status.phase, &job.script));
                }
            }
        }
        let started = |phase| matches!(phase, Phase::Active | Phase::Suspended);
        any_waits |= live.iter().any(|job| !started(job.1));
        any_runs |= live.iter().any(|job| started(job.1));

        let select = |wanted: &dyn Fn(Phase, &Path) -> bool| {
            let chosen = live.iter().filter(|&&(_, phase, script)| wanted(phase, script));
            batches(chosen.map(|job| job.0).collect())
        };
        let call = |name: &str, words: &[&str], batches: Vec<Vec<String>>, action: &str| {
            batches.into_iter().try_for_each(|ids| {
                let ids = if name == "scontrol" { vec![ids.join(",")] } else { ids };
                let output =
                    command::run(client::tool(name, cluster)?.args(words).args(ids), DEADLINE)?;
                match output.succeeded() || only_ended(&output.stderr, &[]) {
                    true => Ok(()),
                    false => Err(client::failure(&output, action)),
                }
            })
        };
        let scontrol = |words: &[&str], wanted: fn(Phase) -> bool, action: &str| {
            call("scontrol", words, select(&|phase, _| wanted(phase)), action)
        };
        // With `hold`, an administrator's own job could be released only by an administrator.
        let hold = || scontrol(&["uhold"], |phase| phase == Phase::Pending, "hold the job");

        match control {
            Control::Cancel => call("scancel", &[], select(&|_, _| true), "cancel the job")?,
            Control::Hold => hold()?,
            Control::Release => {
                // A job that was requeued with a hold is COMPLETING for a while.
                let may_be_held = |phase| matches!(phase, Phase::Held | Phase::Active);
                scontrol(&["release"], may_be_held, "release the job")?;
            }
            Control::Requeue { hold: held } => {
                let verb = if *held { "requeuehold" } else { "requeue" };
                scontrol(&[verb, "Incomplete"], started, "requeue the job")?;
                held.then(hold).transpose()?;
            }
            Control::Signal(signal) => {
                // scancel spares the batch step, and with `--full` srun would get the signal too.
                let scripts: BTreeSet<&Path> = live.iter().map(|job| job.2).collect();
                let stepless: BTreeSet<&Path> =
                    scripts.into_iter().filter(|script| has_no_srun(script)).collect();
                let words = [&format!("--signal={signal}"), "--full"];
                for (full, words) in [(false, &words[..1]), (true, &words[..])] {
                    let ids = select(&|phase, script| {
                        started(phase) && stepless.contains(script) == full
                    });
                    call("scancel", words, ids, "signal the job")?;
                }
            }
            Control::Update(_) => update(cluster, &select(&|phase, _| !started(phase)), &changes)?,
            Control::Unblock => select(&|phase, _| !started(phase))
                .iter()
                .try_for_each(|ids| unblock(cluster, ids))?,
        }
        check_effect(scope, &own, control, targets)?;
    }
    if let Some(id) = suspended {
        bail!(Refused, "Slurm has suspended its job {id}; try again when that runs");
    }
    scope::refuse_unsuited("Slurm", jobs, control, any_waits, any_runs)
}

/// The jobs whose rows show that `control` is yet to take effect, each with its count of requeues.
fn to_be_changed(
    listing: &SlurmListing,
    jobs: &[&Queued],
    control: &Control,
) -> BTreeSet<(JobRange, Option<u32>)> {
    let is_untouched = |status: &Status| match (control, status.state.as_str()) {
        (Control::Cancel, "PENDING" | "RUNNING" | "SUSPENDED") => true,
        // In a federation, this is the origin's row of a job that runs on a sibling.
        (Control::Requeue { .. }, "RUNNING" | "REVOKED") => true,
        (Control::Hold, "PENDING") => status.phase == Phase::Pending,
        (Control::Release, "PENDING") => status.phase == Phase::Held,
        _ => false,
    };
    let ids = jobs.iter().filter_map(|job| Some((SlurmId::parse(&job.id.id)?, &job.script)));
    let members = ids.flat_map(|(id, script)| listing.members(id, script));
    members
        .filter(|(_, status)| is_untouched(status))
        .map(|(range, status)| (range, status.restarts))
        .collect()
}

/// Slurm can accept a control and do nothing, as the origin of a federation's job does with a requeue.
fn check_effect(
    scope: Scope,
    jobs: &[&Queued],
    control: &Control,
    mut left: BTreeSet<(JobRange, Option<u32>)>,
) -> Result<()> {
    for pause in EFFECT_PAUSES.map(Duration::from_secs) {
        if left.is_empty() {
            break;
        }
        sleep(pause);
        // A controller that has taken the control and then falls silent has most likely obeyed.
        let Ok(listing) = Commands.list(scope) else { return Ok(()) };
        left = &left & &to_be_changed(&listing, jobs, control);
    }
    let Some((range, _)) = left.first() else { return Ok(()) };
    let job = batches(BTreeSet::from([*range])).concat().concat();
    Err(err!(
        Refused,
        "Slurm took the request, and left its job {job} as it was; see `scontrol show job {}`",
        range.job
    ))
}

fn has_no_srun(script: &Path) -> bool {
    let text = sendoff_store::files::read(script).ok().flatten().unwrap_or_default();
    String::from_utf8_lossy(&text).lines().any(|line| line == render::NO_SRUN)
}

/// Whether every complaint is of a job that ended since the listing, or has one of the `other` signs.
fn only_ended(stderr: &str, other: &[&str]) -> bool {
    let signs = [&["already finished", "already completing or completed", "Invalid job id"], other]
        .concat();
    !stderr.is_empty() && stderr.lines().all(|line| signs.iter().any(|sign| line.contains(sign)))
}

/// A job that has started since the listing, as when another process unblocked it, needs nothing.
fn unblock(cluster: Option<&str>, ids: &[String]) -> Result<()> {
    let words = ["update", &format!("JobId={}", ids.join(",")), "Dependency="];
    let output = command::run(client::tool("scontrol", cluster)?.args(words), DEADLINE)?;
    match output.succeeded() || only_ended(&output.stderr, &[HAS_STARTED]) {
        true => Ok(()),
        false => Err(client::failure(&output, "update the job")),
    }
}

/// The ids for each call, with the elements of one array as `7_[0-3,9]`.
fn batches(stretches: BTreeSet<JobRange>) -> Vec<Vec<String>> {
    let mut joined: Vec<JobRange> = Vec::new();
    for next in stretches {
        match (joined.last_mut(), next.elements) {
            (Some(JobRange { job, elements: Some((_, end)) }), Some((first, last)))
                if *job == next.job && first <= end.saturating_add(1) =>
            {
                *end = last.max(*end);
            }
            _ => joined.push(next),
        }
    }
    let word = |same: &[JobRange]| {
        let range = |(first, last)| {
            if first == last { format!("{first}") } else { format!("{first}-{last}") }
        };
        match same.iter().map(|stretch| stretch.elements.map(range)).collect::<Option<Vec<_>>>() {
            Some(ranges) => format!("{}_[{}]", same[0].job, ranges.join(",")),
            None => same[0].job.to_string(),
        }
    };
    let words = |batch: &[JobRange]| batch.chunk_by(|a, b| a.job == b.job).map(word).collect();
    joined.chunks(BATCH).map(words).collect()
}

/// A field of `scontrol update`.
#[derive(Debug, PartialEq)]
struct Change {
    key: &'static str,
    value: String,
    /// squeue's letter for the old value, if it prints one that scontrol takes back.
    letter: Option<char>,
}

fn changes(settings: &Settings) -> Result<Vec<Change>> {
    options::validate_values(settings)?;
    options::check_timeout(settings)?;
    let mut job = settings.clone();
    // Licences may also be given by sbatch's name for them.
    let named = job.sbatch.as_mut().and_then(|named| named.remove("licenses"));
    job.sbatch.take_if(|named| named.is_empty());
    scope::refuse_fixed(BackendColumn::Slurm, &job)?;
    let licenses = options::licenses(&job).or(named);
    let size = |memory| whole_mib(memory).to_string();
    let fields = [
        ("Name", Some('j'), job.name),
        ("Partition", Some('P'), job.partition),
        ("Features", Some('f'), job.constraint),
        ("TimeLimit", Some('l'), job.timeout.map(options::time)),
        ("Account", Some('a'), job.account),
        ("QOS", Some('q'), job.qos),
        ("ReservationName", Some('v'), job.reservation),
        ("ReqNodeList", Some('n'), job.nodelist),
        ("ExcNodeList", Some('x'), job.exclude),
        ("Comment", Some('k'), job.comment),
        ("Licenses", Some('W'), licenses),
        ("MinMemoryNode", None, job.memory.map(size)),
        ("MinMemoryCPU", None, job.memory_per_cpu.map(size)),
        ("StartTime", None, job.begin),
    ];
    let change = |(key, letter, value)| Option::map(value, |value| Change { key, value, letter });
    Ok(fields.into_iter().filter_map(change).collect())
}

/// Slurm keeps the fields before the one that it refuses, so after a refusal they are put back.
fn update(cluster: Option<&str>, batches: &[Vec<String>], changes: &[Change]) -> Result<()> {
    let set = |ids: &[String], pairs: &[String]| {
        let mut scontrol = client::tool("scontrol", cluster)?;
        scontrol.args(["update", &format!("JobId={}", ids.join(","))]).args(pairs);
        client::call(&mut scontrol, "update the job").map(drop)
    };
    let (undoable, last): (Vec<_>, Vec<_>) =
        changes.iter().partition(|change| change.letter.is_some());

    // From an old `KEY=VALUE` to the jobs that have it.
    let mut old = BTreeMap::<String, Vec<String>>::new();
    for ids in batches.iter().filter(|_| changes.len() > 1 && !undoable.is_empty()) {
        let letters = undoable.iter().filter_map(|change| change.letter);
        let format: String = letters.map(|letter| format!("{SEPARATOR}%{letter}")).collect();
        let jobs: Vec<&str> = ids.iter().filter_map(|id| id.split('_').next()).collect();
        let mut squeue = client::tool("squeue", cluster)?;
        squeue.args(["--noheader", "--all", "--array", "--states=PENDING"]);
        squeue.args([format!("--format=%i{format}"), format!("--jobs={}", jobs.join(","))]);
        let output = client::call(&mut squeue, "show the job")?;
        for mut row in output.stdout.lines().map(|line| line.split(SEPARATOR)) {
            let id = row.next().unwrap_or_default();
            for (change, value) in undoable.iter().zip(row) {
                let value = if value == "(null)" { "" } else { value };
                old.entry(format!("{}={value}", change.key)).or_default().push(id.to_owned());
            }
        }
    }

    let outcome = [undoable, last].iter().filter(|group| !group.is_empty()).try_for_each(|group| {
        let pairs: Vec<_> =
            group.iter().map(|change| format!("{}={}", change.key, change.value)).collect();
        batches.iter().try_for_each(|ids| set(ids, &pairs))
    });
    if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Refused) {
        for (pair, ids) in old {
            let put_back = |ids| set(ids, slice::from_ref(&pair));
            if let Err(error) = ids.chunks(BATCH).try_for_each(put_back) {
                sendoff_store::warn!("could not put back {pair} after a refused update: {error}");
            }
        }
    }
    outcome
}

#[cfg(test)]
mod tests {
    use super::{super::listing::tests::recorded, *};
    use crate::Options;

    #[test]
    fn ids_are_joined_into_ranges() {
        let listing = recorded();
        let ids = ["11", "11_5", "13"]
            .map(|id| listing.members(SlurmId::parse(id).unwrap(), Path::new("/j")));
        let stretches = ids.into_iter().flatten().map(|(stretch, _)| stretch).collect();
        assert_eq!(batches(stretches), [["11_[0-2,4-20]", "13"]]);
    }

    #[test]
    fn every_option_that_the_table_calls_updatable_is_sent() {
        let mut sent = 0;
        for name in Settings::NAMES {
            let set_to = |value| serde_json::from_str(&format!(r#"{{"{name}":{value}}}"#)).ok();
            let update = [r#""1""#, r#"["a"]"#, "1", "true"].into_iter().find_map(set_to);
            if let Some(update) =
                update.filter(|it| BackendColumn::Slurm.not_updatable(it).is_empty())
            {
                assert_eq!(changes(&update).unwrap().len(), 1, "{name}");
                sent += 1;
            }
        }
        assert!(sent >= 14, "{sent}");
    }

    #[test]
    fn an_update_names_what_cannot_change() {
        let refusal =
            changes(&Options::new().partition("low").cpus(2).setup("x").into()).unwrap_err();
        assert!(refusal.to_string().starts_with("cpus, setup cannot change"), "{refusal}");
        let change = Change { key: "Licenses", value: "a:1".into(), letter: Some('W') };
        assert_eq!(changes(&Options::new().sbatch("licenses", "a:1").into()).unwrap(), [change]);
    }
}
