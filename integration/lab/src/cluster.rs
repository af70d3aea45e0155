//! A cluster in a folder, as its administrator sees it.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

use crate::{
    description::Description,
    folder::{Folder, MARKER},
    network::Loopback,
    process::{self, Pid, Signal},
    start, stop, wait,
};

/// A handle on a cluster. Dropping it leaves the cluster running.
#[derive(Clone, Debug)]
pub struct Cluster(Folder);

/// One of the daemons that a test may stop and start.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Daemon {
    Controller,
    /// The slurmd of this node.
    Node(String),
}

/// This is also the name of its pid file and of its log.
impl fmt::Display for Daemon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Controller => f.write_str("slurmctld"),
            Self::Node(node) => write!(f, "slurmd-{node}"),
        }
    }
}

impl Cluster {
    /// Starts a cluster in a new folder, and returns once every node is idle.
    ///
    /// A start that fails leaves nothing running.
    pub fn up(dir: &Path, description: &Description) -> Result<Self> {
        ensure!(geteuid().is_root(), "needs root");
        description.check()?;
        let folder = Folder(resolve(dir)?);
        start::check_folder(&folder)?;
        if let Err(error) = start::start(&folder, description) {
            return Err(match stop::stop(&folder) {
                Ok(()) => error,
                Err(second) => error.context(second),
            });
        }
        Ok(Self(folder))
    }

    /// The cluster that some process has started in `dir`.
    pub fn at(dir: impl AsRef<Path>) -> Result<Self> {
        let folder = Folder(resolve(dir.as_ref())?);
        ensure!(folder.join(MARKER).exists(), "{} holds no cluster", folder.0.display());
        Ok(Self(folder))
    }

    /// Cancels its jobs and stops its daemons. The folder stays.
    pub fn down(&self) -> Result<()> {
        stop::stop(&self.0)
    }

    pub fn dir(&self) -> &Path {
        &self.0.0
    }

    /// The value of `SLURM_CONF` that leads to it.
    pub fn slurm_conf(&self) -> PathBuf {
        self.0.join("slurm.conf")
    }

    /// The folder of one of the description's users, on its file system.
    pub fn home(&self, user: &str) -> PathBuf {
        self.0.join("home").join(user)
    }

    /// The variables with which Slurm's commands and the tests find it.
    pub fn variables(&self) -> Result<Vec<(String, String)>> {
        let exports = fs::read_to_string(self.0.join("env")).context("the cluster is not up")?;
        let pairs =
            exports.lines().filter_map(|line| line.strip_prefix("export ")?.split_once('='));
        Ok(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
    }

    /// A command line that reaches this cluster and no other.
    pub fn command(&self, words: &[&str]) -> Command {
        self.0.command(words)
    }

    /// Runs one of Slurm's commands, and returns what it printed.
    pub fn slurm(&self, words: &[&str]) -> Result<String> {
        self.0.output(words)
    }

    pub fn pid_file(&self, daemon: &Daemon) -> PathBuf {
        self.0.join(format!("run/{daemon}.pid"))
    }

    /// Sends a signal to a daemon, which must be running.
    pub fn signal(&self, daemon: &Daemon, signal: Signal) -> Result<Pid> {
        let pid = self.0.pid(&daemon.to_string());
        let pid = pid.with_context(|| format!("{daemon} does not run"))?;
        process::send(pid, signal);
        Ok(pid)
    }

    /// Ends a daemon with a signal, and returns once it has ended.
    pub fn stop(&self, daemon: &Daemon, signal: Signal) -> Result<()> {
        let pid = self.signal(daemon, signal)?;
        // A zombie has no program.
        let has_ended = || fs::read_link(format!("/proc/{pid}/exe")).is_err();
        ensure!(wait::within(Duration::from_secs(240), has_ended), "{daemon} does not end");
        Ok(())
    }

    /// Starts a daemon that has been stopped.
    pub fn start(&self, daemon: &Daemon) -> Result<()> {
        let words = match daemon {
            Daemon::Controller => vec!["slurmctld"],
            Daemon::Node(node) => {
                ensure!(
                    self.0.join("spool").join(node).is_dir(),
                    "no node named {node} has a slurmd"
                );
                vec!["slurmd", "-N", node]
            }
        };
        self.0.run("start.log", &Loopback::find()?.wrap(&words))?;
        wait::for_startup(self.0.see_logs(&format!("{daemon} did not start")), || {
            self.0.pid(&daemon.to_string()).is_some()
        })
    }

    /// Whether a node has received a job's script. `id` is the job's own, also in an array.
    pub fn has_script(&self, node: &str, id: &str) -> bool {
        self.0.join(format!("spool/{node}/job{id:0>5}")).exists()
    }
}

/// The path as /proc will show it, without links. Its end need not exist.
fn resolve(path: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(path)?;
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Err(_), Some(parent), Some(name)) => Ok(resolve(parent)?.join(name)),
        (resolved, ..) => resolved.with_context(|| format!("cannot resolve {}", path.display())),
    }
}
