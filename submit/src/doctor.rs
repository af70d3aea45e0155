//! Checking a site: what its scheduler says of itself, the folder, and a probe job.

use std::{os::unix::fs::MetadataExt, time::Duration};

use nix::sys::statvfs::{FsFlags, statvfs};
use sendoff_backend::{
    Control, Finding, Settings, Severity, Span,
    finding::{ok, problem, warning},
};
use sendoff_job::{Request, StoredJob, Work, build};
use sendoff_runner::{Closure, task::task};
use sendoff_store::{Error, Failure, Folder, IoContext, Label, Result, Stream, files, process};

use crate::{
    job_ref::JobRef,
    local_executor::LocalExecutor,
    wait::{self, ResultWait},
};

/// The probe's time limit: enough for slow setup lines, and short enough to be backfilled.
const PROBE_LIMIT: Duration = Duration::from_secs(300);
/// How long a cancelled probe gets to end.
const TIME_TO_END: Duration = Duration::from_secs(15);
/// A folder with less room than this may not hold a snapshot and some results.
const LITTLE_SPACE: u64 = 1 << 30;
const FEW_FILES: u64 = 10_000;
const LONGEST_PENDING: Duration = Duration::from_secs(86_400);

/// Runs the checks. Unless `probe` is `None`, the last is a job that is waited for that long.
pub(crate) fn examine(executor: &LocalExecutor, probe: Option<Duration>) -> Result<Vec<Finding>> {
    let (kind, folder) = (executor.kind(), executor.folder()?);
    let mut findings = kind.backend(&folder).examine(&executor.settings).unwrap_or_else(|error| {
        let advice = "use a login node of a cluster that is up, or choose another executor";
        vec![problem("scheduler", error.to_string(), advice)]
    });
    if findings.is_empty() {
        findings.push(ok("scheduler", format!("none: {kind} jobs run on {}", process::host())));
    }
    findings.push(examine_folder(&folder).unwrap_or_else(|error| {
        let advice = "choose a folder that you can write, on a file system that has hard links";
        problem("folder", error.to_string(), advice)
    }));
    findings.extend(examine_move(&folder));
    findings.extend(examine_libraries());
    if findings.iter().all(|finding| finding.severity != Severity::Problem) {
        findings.push(match (executor.check(), probe) {
            (Err(error), _) => refused(&error),
            (Ok(words), None) => ok("options", words.trim()),
            (Ok(_), Some(patience)) => run_probe(executor, &folder, patience),
        });
    }
    Ok(findings)
}

fn refused(error: &Error) -> Finding {
    let advice = "change the options that it names, in the profile or the flags";
    problem("options", error.to_string(), advice)
}

fn examine_folder(folder: &Folder) -> Result<Finding> {
    let root = folder.root();
    files::make_dir(root)?;
    let trial = tempfile::tempdir_in(root).doing("write in", root)?;
    files::claim_json(&trial.path().join("claim"), &())?;
    let (shown, space) = (root.display(), statvfs(root).doing("read", root)?);
    let free = (space.blocks_available() as u128 * space.fragment_size() as u128) as u64;
    // Some file systems have no fixed number of files, and report 0.
    let has_few_files = space.files() > 0 && (space.files_available() as u128) < FEW_FILES.into();
    let mode = files::require(root)?.metadata().doing("read", root)?.mode();
    Ok(if space.flags().contains(FsFlags::ST_NOEXEC) {
        let found =
            format!("{shown} is mounted with noexec here, and a job runs a program from it");
        warning("folder", found, "unless the nodes mount it otherwise, choose another folder")
    } else if mode & 0o002 != 0 {
        let found = format!("anyone can write {shown}, and so run code as you");
        warning("folder", found, "run `chmod o-w` on it, or choose another")
    } else if free < LITTLE_SPACE || has_few_files {
        let files = space.files_available();
        let found = format!("{shown} has room for only {} MiB in {files} files", free >> 20);
        warning("folder", found, "free some with `sendoff gc`, or choose another folder")
    } else {
        let free = free >> 30;
        ok("folder", format!("{shown} can be written, and its file system has {free} GiB free"))
    })
}

/// A job's script holds the path that its folder had, so the newest job tells whether that has changed.
fn examine_move(folder: &Folder) -> Option<Finding> {
    let newest =
        folder.ids("").flatten().flatten().find_map(|id| StoredJob::open(folder, id).ok())?;
    let (found, cure) = newest.explain_move()?;
    Some(warning("folder", format!("job {} cannot run again: {found}", newest.spec.id), cure))
}

/// Most programs have no shared libraries of their own, and get no finding.
fn examine_libraries() -> Option<Finding> {
    match build::libraries() {
        Ok(names) if names.is_empty() => None,
        Ok(names) => Some(ok("libraries", format!("a job runs copies of {}", names.join(", ")))),
        Err(error) => {
            Some(problem("libraries", error.to_string(), "correct that, and run the doctor again"))
        }
    }
}

/// The user's settings, without those that would delay the probe, repeat it or send mail about it.
fn probe_settings(given: Settings, patience: Duration) -> Settings {
    Settings {
        name: Some("sendoff-doctor".into()),
        timeout: Some(Span(given.timeout.map_or(PROBE_LIMIT, |limit| limit.0.min(PROBE_LIMIT)))),
        // The probe must not stay queued if this process is killed while it waits.
        max_pending: Some(Span(patience.saturating_add(TIME_TO_END).min(LONGEST_PENDING))),
        warning_lead: None,
        hold: None,
        begin: None,
        mail_user: None,
        mail_type: None,
        retries: None,
        max_memory: None,
        max_timeout: None,
        resume_from: None,
        after: None,
        after_any: None,
        ..given
    }
}

fn run_probe(executor: &LocalExecutor, folder: &Folder, patience: Duration) -> Finding {
    let settings = probe_settings(executor.settings.clone(), patience);
    let unit = Label::of::<()>(settings.codec.unwrap_or_default());
    let executor = LocalExecutor { root: executor.root.clone(), settings, ..*executor };
    let work = Work::Closure(Closure::from(task((), |()| |_: &_| Ok(()))).into_writer());
    let job = match executor.submit(work, Request::of(unit.clone(), unit)) {
        Ok(job) => JobRef::Local(job),
        Err(error) => return refused(&error),
    };
    let finding = judge_probe(&job, folder, patience).unwrap_or_else(|error| {
        problem("probe", error.to_string(), "correct that, and run the doctor again")
    });
    let (id, cancelled) = (job.id(None), job.control(Some(0), Control::Cancel));
    let ended = cancelled.and_then(|()| wait::for_state(&job, Some(0), TIME_TO_END));
    match ended.and_then(|_| sendoff_job::gc::remove(folder, id)) {
        Ok(true) => {}
        Ok(false) => {
            sendoff_store::warn!("the probe, job {id}, is still ending; gc will remove it")
        }
        Err(error) => sendoff_store::warn!("the probe, job {id}, is left behind: {error}"),
    }
    finding
}

fn judge_probe(job: &JobRef, folder: &Folder, patience: Duration) -> Result<Finding> {
    let is_over = wait::for_state(job, Some(0), patience)?.is_some();
    let info = job.info(Some(0))?;
    if !is_over && !info.state.is_finished() {
        let why = info.reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
        let (state, waited) = (info.state, Span(patience));
        let found = format!(
            "the probe job was still {state}{why} after {waited}, so the nodes are unchecked"
        );
        let advice = "wait longer, ask for less, or choose an idle partition";
        return Ok(warning("probe", found, advice));
    }
    let Err(error) = ResultWait::<()>::one(job, 0, 0) else {
        let nodes = info.nodes.join(", ");
        let found = format!("a job on {nodes} ran this program, and its result came back");
        return Ok(ok("probe", found));
    };
    let has_log =
        job.paths(0)?.scheduler_log.is_some_and(|log| files::exists(&log).unwrap_or(false));
    let failure = error.failure().ok_or_else(|| error.clone())?;
    let is_unseen = !has_log && matches!(failure, Failure::Launch { .. } | Failure::Lost { .. });
    if is_unseen {
        let hint = if folder.is_shared() { "" } else { ", which is on this machine's own disk" };
        let found =
            format!("the probe job ended without writing to {}{hint}", folder.root().display());
        let advice =
            "choose a folder that the nodes can write at the same path, such as one in your home";
        return Ok(problem("probe", found, advice));
    }
    // The log is about to be removed with the job, so its end is quoted.
    let (mut found, stderr) =
        (format!("the probe job failed: {failure}"), job.whole_log(0, Stream::Stderr)?);
    let unquoted: Vec<&str> = stderr.lines().filter(|line| !found.contains(line.trim())).collect();
    let last = &unquoted[unquoted.len().saturating_sub(5)..];
    found.extend(last.iter().map(|line| format!("\n{line}")));
    let advice = advice_for(failure, &found);
    Ok(problem("probe", found, advice))
}

/// Recognises the messages of the shell and of the dynamic loader in `found`.
fn advice_for(failure: &Failure, found: &str) -> &'static str {
    let says = |signs: &[&str]| signs.iter().any(|sign| found.contains(sign));
    if says(&["GLIBC_"]) {
        "build on a node, or with `cargo zigbuild --target x86_64-unknown-linux-gnu.2.17`"
    } else if says(&["shared libraries"]) {
        "load the library's module in `setup`, or build with --target x86_64-unknown-linux-musl"
    } else if matches!(failure, Failure::Signal { signal: nix::libc::SIGILL, .. })
        || says(&["Exec format error", "Illegal instruction"])
    {
        "build for the nodes' processor, or pick other nodes with `constraint`"
    } else if says(&["Permission denied"]) {
        "choose a folder that the nodes mount without noexec, and check the permissions of what is named"
    } else {
        "correct the `setup` lines, the `launcher` or the `cwd` that it names, so that they work on the nodes"
    }
}
