//! Brings a described cluster up in a new folder.

use std::{
    collections::HashSet,
    os::unix::fs::{chown, symlink},
};

use anyhow::{Context, Result, ensure};
use nix::unistd;

use crate::{
    accounting, cgroup,
    config::{self, Host, NEW_SLURM, Ports},
    description::Description,
    folder::{Folder, MARKER},
    hosts, kafka,
    network::{Loopback, PortClaim},
    wait,
};

/// Refuses a folder that cannot hold a new cluster, before anything is written to it.
pub fn check_folder(folder: &Folder) -> Result<()> {
    let dir = folder.0.to_string_lossy();
    let is_used = ["slurm.conf", "run"].iter().any(|name| folder.join(name).exists());
    ensure!(!is_used, "{dir} has held a cluster already; give a new folder");
    // A socket's path has at most 107 bytes, and slurm.conf has no quoting to speak of.
    let is_plain = dir.chars().all(|c| c.is_ascii_alphanumeric() || "/._+-".contains(c));
    ensure!(is_plain && dir.len() <= 64, "{dir} must be a plain path of at most 64 characters");
    Ok(())
}

/// After an error, the daemons that it has started still run.
pub fn start(folder: &Folder, description: &Description) -> Result<()> {
    create_folders(folder, description)?;
    let loopback = Loopback::find()?;
    hosts::start(folder, description, loopback.address)?;
    create_homes(folder, description)?;
    let claim = PortClaim::new(loopback.address, Ports::needed_by(description))?;
    let slurm_major = slurm_major(&folder.output(&["slurmd", "-V"])?)?;
    let memory_limits = match description.enforce_memory.then(cgroup::of_this_process).flatten() {
        Some(parent) => cgroup::create(folder, &parent)?,
        None => None,
    };
    let has_kafka = description.kafka && slurm_major >= NEW_SLURM;
    let host = Host {
        dir: &folder.0,
        slurm_major,
        address: loopback.address,
        ports: Ports::assign(&claim.ports),
        memory_limits,
        broker: has_kafka.then(|| kafka::start(folder)).transpose()?,
    };
    for (name, text) in config::files(description, &host) {
        folder.write(name, &text, 0o644)?;
    }
    if let Some(script) = &description.prolog {
        folder.write("prolog", script, 0o755)?;
    }

    start_munge(folder)?;
    if description.accounting {
        accounting::start(folder, description, &host, &loopback)?;
    }
    start_slurm(folder, description, &loopback)?;

    let export = |(name, value)| format!("export {name}={value}\n");
    let exports: String = config::variables(description, &host).into_iter().map(export).collect();
    folder.write("env", &exports, 0o644)
}

fn create_folders(folder: &Folder, description: &Description) -> Result<()> {
    for name in ["run", "log", "state", "spool", "dev"] {
        folder.create_dir(name)?;
    }
    folder.write(MARKER, "", 0o644)?;
    for node in description.running_nodes() {
        folder.create_dir(&format!("spool/{node}"))?;
    }
    // Slurm ignores a GPU that has no device file.
    let gpus = description.nodes.iter().filter_map(|group| Some(group.gpus.as_ref()?.count));
    for index in 0..gpus.max().unwrap_or(0) {
        symlink("/dev/null", folder.join(format!("dev/gpu{index}")))?;
    }
    Ok(())
}

fn create_homes(folder: &Folder, description: &Description) -> Result<()> {
    folder.create_dir("home")?;
    let open_to_all =
        ["chmod", "1777", &folder.join(hosts::MOUNT).display().to_string()].map(String::from);
    folder
        .run("start.log", &[hosts::enter(folder, hosts::LOGINS[0]), open_to_all.into()].concat())?;
    for name in description.users.iter().map(|user| &user.name) {
        let user = unistd::User::from_name(name)?;
        let user = user.with_context(|| format!("the host has no user named {name}"))?;
        let home = format!("home/{name}");
        folder.create_dir(&home)?;
        chown(folder.join(home), Some(user.uid.as_raw()), Some(user.gid.as_raw()))?;
    }
    Ok(())
}

/// Reads an answer such as `slurm-wlm 22.05.8`.
fn slurm_major(version: &str) -> Result<u32> {
    let major = version.split([' ', '.']).find_map(|word| word.parse().ok());
    major.with_context(|| format!("slurmd gives no version in {version:?}"))
}

fn start_munge(folder: &Folder) -> Result<()> {
    folder.run("start.log", &["mungekey", "--create", &folder.flag("--keyfile", "munge.key")])?;
    let munged = [
        "munged",
        // Without it, munged distrusts folders under /tmp or a home.
        "--force",
        &folder.flag("--key-file", "munge.key"),
        &folder.flag("--seed-file", "munge.seed"),
        &folder.flag("--socket", "run/munge"),
        &folder.flag("--pid-file", "run/munged.pid"),
        &folder.flag("--log-file", "log/munged.log"),
    ];
    folder.run("start.log", &munged)
}

pub fn start_slurmd(folder: &Folder, loopback: &Loopback, node: &str) -> Result<()> {
    let entering = hosts::enter(folder, node);
    let entering: Vec<&str> = entering.iter().map(String::as_str).collect();
    // Jobs would inherit what our caller ignores, such as nohup's signal.
    let slurmd = ["env", "--default-signal", "slurmd", "-N", node];
    folder.run("start.log", &loopback.wrap(&[&entering[..], &slurmd].concat()))
}

fn start_slurm(folder: &Folder, description: &Description, loopback: &Loopback) -> Result<()> {
    folder.run("start.log", &loopback.wrap(&["slurmctld"]))?;
    wait::for_startup(folder.see_logs("slurmctld did not start"), || {
        folder.output(&["scontrol", "show", "partition"]).is_ok()
    })?;
    let nodes = description.running_nodes();
    for node in &nodes {
        start_slurmd(folder, loopback, node)?;
    }
    wait::for_startup(folder.see_logs("not every node came up"), || {
        let rows =
            folder.output(&["sinfo", "--all", "-h", "-N", "-o", "%N %t"]).unwrap_or_default();
        let idle: HashSet<_> = rows.lines().filter_map(|row| row.strip_suffix(" idle")).collect();
        nodes.iter().all(|node| idle.contains(node.as_str()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_is_read_whatever_the_package_is_called() {
        assert_eq!(slurm_major("slurm-wlm 22.05.8").unwrap(), 22);
        assert_eq!(slurm_major("slurm 26.05.0-0rc1").unwrap(), 26);
        assert!(slurm_major("slurm").is_err());
    }

    #[test]
    fn a_folder_must_be_new_short_and_plain() -> Result<()> {
        let refusal = |dir: &str| check_folder(&Folder(dir.into())).unwrap_err().to_string();
        assert!(refusal("/no such").contains("plain path"));
        assert!(refusal(&"/long".repeat(13)).contains("at most 64"));
        let used = tempfile::tempdir()?;
        std::fs::write(used.path().join("slurm.conf"), "")?;
        assert!(refusal(&used.path().to_string_lossy()).contains("has held a cluster"));
        check_folder(&Folder("/no-such/cluster_1".into()))
    }
}
