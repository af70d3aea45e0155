//! Starts and stops the cluster and the Flux instance of one run, and makes commands that reach them.

use std::{
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use nix::unistd::{getegid, geteuid};
use sendoff_lab::privilege::TEST_USER;
use sendoff_lab::{
    Cluster, FileSystem, LOGINS, PROGRAM_VARIABLE, Placement, SCRATCH_VARIABLE, is_slurm_variable,
    process, signals,
};

use super::{
    args::{Args, Target},
    child,
};
use crate::exit::{Failed, say};

/// These describe the schedulers of another run, if this one was started inside it.
const STALE_VARIABLES: [&str; 11] = [
    "SENDOFF_IT_QSUB",
    "SENDOFF_IT_NEW_SLURM",
    "SENDOFF_IT_SHARED",
    "SENDOFF_IT_ACCOUNTING",
    "SENDOFF_IT_CLUSTER",
    "SENDOFF_IT_FLUX",
    "SENDOFF_IT_HIERARCHY",
    "SENDOFF_IT_KAFKA",
    "SENDOFF_IT_OOM",
    SCRATCH_VARIABLE,
    // With it, the executor `auto` would pick the instance that this runs in.
    "FLUX_URI",
];

pub struct Schedulers {
    pub target: Target,
    pub checkout: PathBuf,
    /// This run's folder in `logs/integration`.
    pub logs: PathBuf,
    /// The throwaway cluster, once it is up.
    pub cluster: Option<Cluster>,
    /// The folder of that cluster, and of those that tests start.
    pub scratch: Option<PathBuf>,
    /// This program, which is run again as root for all that needs root.
    program: PathBuf,
    /// The whole environment of every command.
    variables: BTreeMap<OsString, OsString>,
    is_stopped: bool,
}

impl Schedulers {
    pub fn new(checkout: &Path, args: &Args) -> Result<Self> {
        let began = jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S");
        let logs = checkout.join(format!("logs/integration/{began}-{}", std::process::id()));
        let logs = env::var_os(super::guest::LOGS_VARIABLE).map_or(logs, PathBuf::from);
        fs::create_dir_all(&logs).with_context(|| format!("cannot create {}", logs.display()))?;
        let is_stale = |name: &OsStr| STALE_VARIABLES.iter().any(|stale| name == *stale);
        let mut schedulers = Self {
            target: args.target.clone(),
            checkout: checkout.to_owned(),
            logs,
            cluster: None,
            scratch: None,
            program: env::args_os().next().context("this program has no name")?.into(),
            variables: env::vars_os().filter(|(name, _)| !is_stale(name)).collect(),
            is_stopped: false,
        };
        if args.kafka {
            schedulers.set("KAFKA", "1");
        }
        if let Target::Throwaway { accounting, file_system, .. } = &args.target {
            schedulers.set("ACCOUNTING", if *accounting { "1" } else { "" });
            schedulers.set(
                "SHARED",
                match file_system {
                    FileSystem::Local => String::new(),
                    FileSystem::Nfs { version } => format!("nfs{version}"),
                    FileSystem::MooseFs => "moosefs".into(),
                },
            );
        }
        Ok(schedulers)
    }

    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.variables.insert(name.into(), value.into());
    }

    pub fn variables(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.variables.iter()
    }

    /// The variable `SENDOFF_IT_<name>`, as the tests will see it.
    pub fn setting(&self, name: &str) -> Option<&OsString> {
        let value = self.variables.get(OsStr::new(&format!("SENDOFF_IT_{name}")));
        value.filter(|value| !value.is_empty())
    }

    /// The Debian release whose Slurm is used, unless it is the host's.
    pub fn release(&self) -> Option<&str> {
        match &self.target {
            Target::Throwaway { release, .. } => release.as_deref(),
            _ => None,
        }
    }

    /// A command that runs as the caller, on the host.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(&self.variables);
        command
    }

    /// A command that runs as root beside the throwaway cluster's Slurm. On a site it is the caller's.
    pub fn beside_slurm(&self, program: impl AsRef<OsStr>) -> Command {
        let words = [self.prefix(), vec![program.as_ref().into()]].concat();
        let mut command = self.command(&words[0]);
        command.args(&words[1..]);
        command
    }

    fn prefix(&self) -> Vec<OsString> {
        let mut words = Vec::new();
        if matches!(self.target, Target::Throwaway { .. } | Target::Qsub(_)) && !geteuid().is_root()
        {
            let mut path = OsString::from("PATH=");
            path.push(env::var_os("PATH").unwrap_or_default());
            words.extend(["sudo", "--preserve-env", "--set-home", "env"].map(OsString::from));
            words.push(path);
        }
        if let Some(release) = self.release() {
            words.extend([self.checkout.join("integration/in-debian").into(), release.into()]);
        }
        words
    }

    /// A command of the tests' user, in that user's home on the first login host. On a site it is the caller's.
    pub fn unprivileged(&self, program: &Path) -> Command {
        if let Target::Qsub(_) = self.target {
            let mut command = self.qsub_cluster("run");
            command.arg(program);
            return command;
        }
        let Some(cluster) = &self.cluster else { return self.command(program) };
        let home = cluster.home(TEST_USER).display().to_string();
        let mut command = self.beside_slurm("env");
        command.args(cluster.entering(LOGINS[0]));
        // The user's number is looked up beside Slurm, which may be in another root.
        command.arg(self.programs().join("lab")).arg("as-test-user");
        command.args(["env", &format!("--chdir={home}"), "-u", "TMPDIR", "-u", "XDG_RUNTIME_DIR"]);
        command.args(
            [
                ("HOME", &*home),
                ("USER", TEST_USER),
                ("LOGNAME", TEST_USER),
                ("SENDOFF_IT_FOLDER", &home),
            ]
            .map(|(name, value)| format!("{name}={value}")),
        );
        command.arg(program);
        command
    }

    fn qsub_cluster(&self, verb: &str) -> Command {
        let mut command = self.beside_slurm(self.checkout.join("integration/qsub/cluster"));
        command.arg(verb).arg(self.scratch.as_ref().unwrap_or(&self.logs).join("qsub"));
        command
    }

    /// A folder for copies of programs, which the tests' user may read even if the checkout is closed.
    pub fn programs(&self) -> PathBuf {
        self.scratch.as_ref().unwrap_or(&self.logs).join("programs")
    }

    /// The command of `--exec`. It stays the caller's where it can, since cargo under sudo would
    /// leave files owned by root.
    pub fn users_command(&self, words: &[OsString], is_unprivileged: bool) -> Result<Command> {
        let entering =
            self.cluster.as_ref().map(|cluster| cluster.entering(LOGINS[0])).unwrap_or_default();
        let mut command = if is_unprivileged {
            let copy = self.programs().join(Path::new(&words[0]).file_name().unwrap_or_default());
            copy_program(words[0].as_ref(), &copy)
                .with_context(|| format!("cannot copy {:?}", words[0]))?;
            self.unprivileged(&copy)
        } else if let Target::Qsub(_) = self.target {
            self.unprivileged(words[0].as_ref())
        } else if self.release().is_some() || !entering.is_empty() {
            let mut command = self.beside_slurm("env");
            command.args(entering).args(["env", "--chdir"]).arg(env::current_dir()?).arg(&words[0]);
            command
        } else {
            self.command(&words[0])
        };
        command.args(&words[1..]).envs(self.setting("FLUX").map(|uri| ("FLUX_URI", uri)));
        Ok(command)
    }

    pub fn install(&self) -> Result<()> {
        // No signal is passed on to this, since apt must not be left halfway.
        Failed::check(self.beside_slurm(&self.program).args(["cluster", "install"]).status()?)?;
        Ok(signals::check()?)
    }

    pub fn start(&mut self) -> Result<()> {
        let jobs = self.logs.join("jobs");
        if let Target::Site { placement, folder } = self.target.clone() {
            return self.use_site(&placement, &folder, &jobs);
        }
        fs::create_dir(&jobs)?;
        self.set("SENDOFF_IT_FOLDER", jobs);
        match self.target {
            Target::Throwaway { .. } => self.start_cluster(),
            Target::Qsub(scheduler) => {
                self.make_scratch()?;
                self.set("SENDOFF_IT_QSUB", scheduler);
                Ok(Failed::check(child::run(self.qsub_cluster("up").arg(scheduler))?)?)
            }
            _ => self.flux_uri().map(drop),
        }
    }

    fn make_scratch(&mut self) -> Result<PathBuf> {
        // Not in the checkout, whose path may be too long for a socket or closed to other users.
        let scratch = tempfile::Builder::new().prefix("sendoff-").tempdir_in("/tmp")?.keep();
        self.scratch = Some(scratch.clone());
        // The tests' user makes the folders of further clusters here.
        fs::set_permissions(&scratch, Permissions::from_mode(0o1777))?;
        Ok(scratch)
    }

    fn use_site(&mut self, placement: &Placement, folder: &Path, link: &Path) -> Result<()> {
        let own = folder.join(self.logs.file_name().unwrap_or_default());
        fs::create_dir_all(&own).with_context(|| format!("cannot create {}", own.display()))?;
        let own = own.canonicalize()?;
        symlink(&own, link)?;
        self.set("SENDOFF_IT_FOLDER", own);
        placement.variables().into_iter().for_each(|(name, value)| self.set(&name, value));
        Ok(())
    }

    fn start_cluster(&mut self) -> Result<()> {
        self.variables.retain(|name, _| !is_slurm_variable(name));
        self.install()?;
        let scratch = self.make_scratch()?;
        copy_program(&self.program, &self.programs().join("lab"))?;
        self.set(PROGRAM_VARIABLE, self.programs().join("lab"));
        self.set(SCRATCH_VARIABLE, &scratch);
        let dir = scratch.join("cluster");
        Failed::check(child::run(
            self.beside_slurm(&self.program).args(["cluster", "up"]).arg(&dir),
        )?)?;
        let cluster = Cluster::at(dir)?;
        cluster.variables()?.into_iter().for_each(|(name, value)| self.set(&name, value));
        self.cluster = Some(cluster);
        Ok(())
    }

    /// The address of this run's Flux instance, which is started if it does not run yet.
    pub fn flux_uri(&mut self) -> Result<OsString> {
        if let Some(uri) = self.setting("FLUX") {
            return Ok(uri.clone());
        }
        let mut up = self.command(self.checkout.join("integration/flux-instance"));
        up.arg("up").arg(self.logs.join("flux")).stderr(Stdio::inherit());
        let uri = process::output(&mut up).map_err(|_| Failed(1))?;
        self.set("SENDOFF_IT_FLUX", &uri);
        Ok(uri.into())
    }

    /// Stops all that was started, and keeps its logs. One step's failure does not skip the others.
    pub fn stop(&mut self) -> Result<()> {
        self.is_stopped = true;
        let mut is_clean = true;
        let flux = self.logs.join("flux");
        if fs::metadata(flux.join("uri")).is_ok_and(|uri| uri.len() > 0) {
            let script = self.checkout.join("integration/flux-instance");
            is_clean &= self.despite_signals(Vec::new(), &[&script, &"down", &flux]);
        }
        if let Some(scratch) = &self.scratch {
            let entries = fs::read_dir(scratch).into_iter().flatten().flatten();
            for cluster in entries.filter_map(|entry| Cluster::at(entry.path()).ok()) {
                is_clean &= self.stop_cluster(&cluster);
            }
            if let Target::Qsub(_) = self.target {
                let (script, dir) =
                    (self.checkout.join("integration/qsub/cluster"), scratch.join("qsub"));
                is_clean &= self.despite_signals(self.prefix(), &[&script, &"down", &dir]);
                let keep = r#"tar -cC "$1" --exclude=bin --warning=none home up.log | tar -xC "$2" --no-same-owner"#;
                self.despite_signals(self.prefix(), &[&"sh", &"-c", &keep, &"-", &dir, &self.logs]);
            }
            if !geteuid().is_root() {
                let owner = format!("{}:{}", geteuid(), getegid());
                self.despite_signals(self.prefix(), &[&"chown", &"-hR", &owner, &self.logs]);
            }
            self.despite_signals(self.prefix(), &[&"rm", &"-rf", scratch]);
        }
        say(format_args!("Logs: {}", self.logs.display()));
        if is_clean { Ok(()) } else { Err(Failed(1).into()) }
    }

    fn stop_cluster(&self, cluster: &Cluster) -> bool {
        let as_root = |words: &[&dyn AsRef<OsStr>]| self.despite_signals(self.prefix(), words);
        let kept = self.logs.join(cluster.dir().file_name().unwrap_or_default());
        let _ = fs::create_dir(&kept);
        // The shared files go with their server. Copies of programs are large, and tell nothing.
        let script =
            r#"tar -cC "$1" --exclude=bin --warning=none shared | tar -xC "$2" --no-same-owner"#;
        let on_login =
            [self.prefix(), cluster.entering(LOGINS[0]).into_iter().map(OsString::from).collect()];
        self.despite_signals(
            on_login.concat(),
            &[&"timeout", &"-sKILL", &"120", &"sh", &"-c", &script, &"-", &cluster.dir(), &kept],
        );
        let is_down = as_root(&[&self.program, &"cluster", &"down", &cluster.dir()]);
        let script = r#"tar -cC "$1" --exclude=bin --warning=none --ignore-failed-read slurm.conf home -C log . | tar -xC "$2" --no-same-owner"#;
        as_root(&[&"sh", &"-c", &script, &"-", &cluster.dir(), &kept]);
        is_down
    }

    /// Runs a step of stopping, and says whether it succeeded. A second Ctrl-C must not end it.
    fn despite_signals(&self, prefix: Vec<OsString>, words: &[&dyn AsRef<OsStr>]) -> bool {
        let mut command = self.command("env");
        command.arg("--ignore-signal=INT,QUIT,TERM,HUP,PIPE").args(prefix).args(words);
        command.current_dir(&self.checkout).status().is_ok_and(|status| status.success())
    }
}

/// Every user can run the copy, whatever the caller's umask is.
pub fn copy_program(from: &Path, to: &Path) -> Result<()> {
    let dir = to.parent().context("a program's copy has a folder")?;
    fs::create_dir_all(dir).and_then(|()| fs::copy(from, to))?;
    Ok([dir, to]
        .iter()
        .try_for_each(|path| fs::set_permissions(path, Permissions::from_mode(0o755)))?)
}

/// This covers a panic.
impl Drop for Schedulers {
    fn drop(&mut self) {
        if !self.is_stopped {
            let _ = self.stop();
        }
    }
}
