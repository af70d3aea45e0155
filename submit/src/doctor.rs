//! Checking a site: what its scheduler says of itself, the folder, and a probe job.

use std::{fs, os::unix::fs::MetadataExt, time::Duration};

use nix::sys::statvfs::statvfs;
use sendoff_backend::{
    BackendKind, Settings, Span,
    finding::{ok, problem, warning},
    options_of,
};
use sendoff_store::{Folder, error::Doing, files, process};

use crate::{Error, Executor, Failure, Finding, Job, Result, Severity, ssh::Errand, task};

/// The probe's time limit: enough for slow setup lines, and short enough to be backfilled.
const PROBE_LIMIT: Duration = Duration::from_secs(300);
/// How long a cancelled probe gets to end.
const WINDING_DOWN: Duration = Duration::from_secs(15);
/// Room for a snapshot and some results.
const LITTLE_SPACE: u64 = 1 << 30;
const FEW_FILES: u64 = 10_000;

impl Executor {
    /// Checks whether jobs with this executor's options can run, and says what to change.
    ///
    /// It asks the scheduler about itself and tries the folder. Then, unless `probe` is `None` or a
    /// problem has been found, it submits a job that does nothing, to see that the nodes share the
    /// folder and can run this program. It waits that long for the job, and then removes it.
    ///
    /// ```
    /// # sendoff::init();
    /// # let folder = tempfile::tempdir()?;
    /// # let executor = sendoff::Executor::local(&folder)?;
    /// let findings = executor.doctor(Some(std::time::Duration::from_secs(120)));
    /// assert!(findings.iter().all(|finding| finding.severity != sendoff::Severity::Problem));
    /// # anyhow::Ok(())
    /// ```
    pub fn doctor(&self, probe: Option<Duration>) -> Vec<Finding> {
        let findings = match self.site() {
            Some(site) => site.ask(Errand::Doctor(probe)),
            None => self.examine(probe),
        };
        findings.unwrap_or_else(|error| {
            let check = if self.site().is_some() { "login" } else { "folder" };
            vec![problem(check, error.to_string(), "correct that, and run the doctor again")]
        })
    }

    fn examine(&self, probe: Option<Duration>) -> Result<Vec<Finding>> {
        let (kind, folder) = (self.kind()?, Folder::new(self.folder())?);
        let settings = Settings::from(self.options());
        let mut findings = kind.backend(&folder).examine(&settings).unwrap_or_else(|error| {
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
        let is_sound = findings.iter().all(|finding| finding.severity != Severity::Problem);
        if is_sound {
            findings.push(match (self.check(), probe) {
                (Err(error), _) => refused(&error),
                (Ok(words), None) => ok("options", words.trim()),
                (Ok(_), Some(patience)) => run_probe(&folder, kind, settings, patience),
            });
        }
        Ok(findings)
    }
}

fn refused(error: &Error) -> Finding {
    problem(
        "options",
        error.to_string(),
        "change the options that it names, in the profile or the flags",
    )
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
    Ok(if fs::metadata(root).doing("read", root)?.mode() & 0o002 != 0 {
        let found = format!("anyone can write {shown}, and so run code as you");
        warning("folder", found, "run `chmod o-w` on it, or choose another")
    } else if free < LITTLE_SPACE || has_few_files {
        let files = space.files_available();
        let found = format!("{shown} has room for only {} MiB in {files} files", free >> 20);
        warning("folder", found, "free some with `sendoff gc`, or choose another folder")
    } else {
        ok(
            "folder",
            format!("{shown} can be written, and its file system has {} GiB free", free >> 30),
        )
    })
}

/// The same place and surroundings, without what would delay the probe, repeat it or tell anyone of it.
fn probe_settings(given: Settings, patience: Duration) -> Settings {
    Settings {
        name: Some("sendoff-doctor".into()),
        timeout: Some(Span(given.timeout.map_or(PROBE_LIMIT, |limit| limit.0.min(PROBE_LIMIT)))),
        // In case this process is killed while it waits.
        max_pending: Some(Span(
            patience.saturating_add(WINDING_DOWN).min(Duration::from_secs(86_400)),
        )),
        warning_lead: None,
        hold: None,
        begin: None,
        mail_user: None,
        mail_type: None,
        retries: None,
        resume_from: None,
        after: None,
        after_any: None,
        ..given
    }
}

fn run_probe(
    folder: &Folder,
    kind: BackendKind,
    settings: Settings,
    patience: Duration,
) -> Finding {
    let options = options_of(probe_settings(settings, patience));
    // A new executor, since this one's key would attach to another job.
    let job = Executor::named(kind.name(), folder.root())
        .and_then(|executor| executor.with(options).submit(task!(|_| Ok(()))));
    let job = match job {
        Ok(job) => job,
        Err(error) => return refused(&error),
    };
    let finding = judge(&job, folder, patience).unwrap_or_else(|error| {
        problem("probe", error.to_string(), "correct that, and run the doctor again")
    });
    let is_over = job.cancel().and_then(|()| job.wait_timeout(WINDING_DOWN));
    match is_over.and_then(|_| sendoff_job::gc::remove(folder, job.id())) {
        Ok(true) => {}
        Ok(false) => {
            sendoff_store::warn!("the probe, job {}, is still ending; gc will remove it", job.id())
        }
        Err(error) => sendoff_store::warn!("the probe, job {}, is left behind: {error}", job.id()),
    }
    finding
}

fn judge(job: &Job<()>, folder: &Folder, patience: Duration) -> Result<Finding> {
    let is_over = job.wait_timeout(patience)?.is_some();
    let info = job.info()?;
    if !is_over && !info.state.is_finished() {
        let why = info.reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
        let found = format!(
            "the probe job was still {}{why} after {}, so the nodes are unchecked",
            info.state,
            Span(patience)
        );
        return Ok(warning(
            "probe",
            found,
            "wait longer, ask for less, or choose an idle partition",
        ));
    }
    let Err(error) = job.result() else {
        let nodes = info.nodes.join(", ");
        return Ok(ok(
            "probe",
            format!("a job on {nodes} ran this program, and its result came back"),
        ));
    };
    let has_log = job.paths()?.scheduler_log.is_some_and(|log| log.exists());
    let failure = error.failure().ok_or_else(|| error.clone())?;
    let is_unseen = !has_log && matches!(failure, Failure::Launch { .. } | Failure::Lost { .. });
    if is_unseen {
        let hint = if folder.may_lag() { "" } else { ", which is on this machine's own disk" };
        let found =
            format!("the probe job ended without writing to {}{hint}", folder.root().display());
        let advice =
            "choose a folder that the nodes can write at the same path, such as one in your home";
        return Ok(problem("probe", found, advice));
    }
    // The log is about to be removed with the job, so its end is quoted.
    let (mut found, said) = (format!("the probe job failed: {failure}"), job.stderr()?);
    let news: Vec<&str> = said.lines().filter(|line| !found.contains(line.trim())).collect();
    found.extend(news[news.len().saturating_sub(5)..].iter().map(|line| format!("\n{line}")));
    let advice = cure(&found);
    Ok(problem("probe", found, advice))
}

fn cure(found: &str) -> &'static str {
    let says = |signs: &[&str]| signs.iter().any(|sign| found.contains(sign));
    if says(&["GLIBC_", "shared libraries"]) {
        "load the library's module in `setup`, or build with --target x86_64-unknown-linux-musl"
    } else if says(&["Exec format error", "SIGILL", "Illegal instruction"]) {
        "build for the nodes' processor, or pick other nodes with `constraint`"
    } else if says(&["Permission denied"]) {
        "choose a folder that the nodes mount without noexec, and check the permissions of what is named"
    } else {
        "correct the `setup` lines, the `launcher` or the `cwd` that it names, so that they work on the nodes"
    }
}
