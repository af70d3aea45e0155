//! The folder that holds a cluster, and the programs that run against it.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
};

use anyhow::{Context, Result, ensure};

use crate::process::{self, Pid};

/// Whether Slurm's commands read this variable, so that it could redirect a job or change it.
pub fn is_slurm_variable(name: &OsStr) -> bool {
    let prefixes = ["SLURM_", "SBATCH_", "SRUN_", "SQUEUE_", "SACCT_", "SCANCEL_", "SINFO_"];
    prefixes.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

/// The file that tells a cluster's folder from any other, so that no other daemons are stopped.
pub const MARKER: &str = "throwaway-cluster";

#[derive(Clone, Debug)]
pub struct Folder(pub PathBuf);

impl Folder {
    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.join(name)
    }

    /// An argument such as `--socket=DIR/run/munge`.
    pub fn flag(&self, flag: &str, name: &str) -> String {
        format!("{flag}={}", self.join(name).display())
    }

    /// Other users must be able to enter it, whatever the caller's umask is.
    pub fn create_dir(&self, name: &str) -> Result<()> {
        let path = self.join(name);
        fs::create_dir_all(&path)
            .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o755)))
            .with_context(|| format!("cannot create {}", path.display()))
    }

    pub fn write(&self, name: &str, text: &str, mode: u32) -> Result<()> {
        let path = self.join(name);
        // The mode is set first, since the text may hold a password.
        File::create(&path)
            .and_then(|file| file.set_permissions(Permissions::from_mode(mode)))
            .and_then(|()| fs::write(&path, text))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// A command for this cluster, whatever the caller has set up for another.
    pub fn command(&self, words: &[impl AsRef<OsStr>]) -> Command {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).stdin(Stdio::null());
        for (name, _) in env::vars_os().filter(|(name, _)| is_slurm_variable(name)) {
            command.env_remove(name);
        }
        command.env("SLURM_CONF", self.join("slurm.conf")).env("PATH", path_with_daemons());
        command
    }

    /// Runs a command, and returns what it printed.
    pub fn output(&self, words: &[impl AsRef<OsStr>]) -> Result<String> {
        process::output(&mut self.command(words))
    }

    /// A command that prints to `log/NAME`, since a daemon would keep a pipe open.
    fn logged(&self, log: &str, words: &[impl AsRef<OsStr>]) -> Result<Command> {
        let file = File::options().create(true).append(true).open(self.join("log").join(log))?;
        let mut command = self.command(words);
        command.current_dir(&self.0).stdout(file.try_clone()?).stderr(file);
        Ok(command)
    }

    /// Runs a command that prints to `log/NAME`, and quotes that log if it fails.
    pub fn run(&self, log: &str, words: &[impl AsRef<OsStr>]) -> Result<()> {
        let program = words[0].as_ref().display();
        let status = self.logged(log, words)?.status();
        let status = status.with_context(|| format!("cannot run {program}"))?;
        let said = || fs::read_to_string(self.join("log").join(log)).unwrap_or_default();
        ensure!(status.success(), "{program} failed ({status}): {}", said().trim());
        Ok(())
    }

    /// Starts a program that stays in the foreground as a daemon, with `log/NAME.log` and
    /// `run/NAME.pid`. In a session of its own, a Ctrl-C does not reach it.
    pub fn spawn_daemon(&self, name: &str, words: &[&str], input: Option<File>) -> Result<()> {
        let mut command = self.logged(&format!("{name}.log"), &[&["setsid"], words].concat())?;
        let mut child = command.stdin(input.map_or_else(Stdio::null, Stdio::from)).spawn()?;
        let pid = child.id().to_string();
        // A test's process may outlive the daemon, which would then stay as a zombie.
        thread::spawn(move || child.wait());
        self.write(&format!("run/{name}.pid"), &pid, 0o644)
    }

    /// The process that `run/NAME.pid` names, if it still runs.
    pub fn pid(&self, name: &str) -> Option<Pid> {
        let text = fs::read_to_string(self.join(format!("run/{name}.pid"))).ok()?;
        Some(Pid::from_raw(text.trim().parse().ok()?)).filter(|pid| self.owns(*pid))
    }

    /// Pids get reused, so a process is the cluster's only while it has one of its files open.
    pub fn owns(&self, pid: Pid) -> bool {
        let own = ["log", "run", "spool", "state", "db"].map(|name| self.join(name));
        // The files of a newer Slurm show with the path of the root that it runs in before them.
        let own = own.each_ref().map(|dir| dir.strip_prefix("/").unwrap_or(dir));
        let is_own = |parent: &Path| own.iter().any(|dir| parent.ends_with(dir));
        process::open_files(pid).any(|path| path.ancestors().any(is_own))
    }

    pub fn see_logs(&self, problem: &str) -> String {
        format!("{problem}; see {}", self.join("log").display())
    }
}

/// The caller's PATH, and the folders of the daemons, which an ordinary user's lacks.
pub fn path_with_daemons() -> OsString {
    let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    path.push(":/usr/sbin:/sbin");
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pid_file_counts_only_while_its_process_has_a_file_of_the_cluster_open() -> Result<()> {
        let dir = tempfile::tempdir()?;
        let folder = Folder(dir.path().canonicalize()?.join("cluster"));
        folder.create_dir("run")?;
        folder.write("run/own.pid", &format!("{}\n", Pid::this()), 0o644)?;
        let _of_a_neighbour = File::create(dir.path().join("cluster2"))?;
        assert_eq!(folder.pid("own"), None);
        let _log = File::create(folder.join("log"))?;
        assert_eq!(folder.pid("own"), Some(Pid::this()));
        Ok(())
    }
}
