//! Installs the Debian packages that a cluster needs.

use std::{
    fs::{self, Permissions},
    io::ErrorKind,
    os::unix::fs::PermissionsExt,
    process::Command,
};

use anyhow::{Result, bail, ensure};

use crate::{
    FileSystem, description::Description, folder::path_with_daemons, privilege::TEST_USER,
};

/// Debian starts each daemon that it installs, unless this file forbids it.
const POLICY: &str = "/usr/sbin/policy-rc.d";

/// Installs those that are missing.
pub fn install(description: &Description) -> Result<()> {
    let wanted = wanted_by(description);
    let mut missing = Vec::new();
    for package in &wanted {
        match Command::new("dpkg-query").args(["-Wf", "${db:Status-Status}", package]).output() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                bail!("this is not Debian or a relative; the cluster needs {}", wanted.join(" "))
            }
            answer => missing.extend((answer?.stdout != b"installed").then_some(*package)),
        }
    }
    create_test_user()?;
    if missing.is_empty() {
        return Ok(());
    }
    if fs::exists(POLICY)? {
        return apt_install(&missing);
    }
    let installed = forbid_daemons().and_then(|()| apt_install(&missing));
    installed.and(fs::remove_file(POLICY).map_err(Into::into))
}

fn create_test_user() -> Result<()> {
    if nix::unistd::User::from_name(TEST_USER)?.is_none() {
        // It has a shell for the tests of ssh, and no password that could match.
        let account = [
            "--system",
            "--user-group",
            "--home-dir=/nonexistent",
            "--shell=/bin/sh",
            "--password=*",
        ];
        crate::process::output(
            Command::new("useradd").env("PATH", path_with_daemons()).args(account).arg(TEST_USER),
        )?;
    }
    Ok(())
}

fn wanted_by(description: &Description) -> Vec<&'static str> {
    let mut wanted = vec!["slurmctld", "slurmd", "slurm-client", "munge"];
    // The suite's tests run these beside the cluster.
    wanted.extend(["procps", "openssh-server", "openssh-client", "python3"]);
    if description.accounting {
        wanted.extend(["slurmdbd", "mariadb-server"]);
    }
    wanted.extend(match description.file_system {
        FileSystem::Local => &[][..],
        FileSystem::Nfs { .. } => {
            &["user-mode-linux", "nfs-kernel-server", "kmod", "iproute2", "e2fsprogs", "binutils"]
        }
        FileSystem::MooseFs => {
            &["moosefs-master", "moosefs-chunkserver", "moosefs-client", "fuse3", "iproute2"]
        }
    });
    if description.kafka {
        wanted.extend(["kcat", "jq"]);
    }
    wanted
}

fn forbid_daemons() -> Result<()> {
    fs::write(POLICY, "#!/bin/sh\nexit 101\n")?;
    Ok(fs::set_permissions(POLICY, Permissions::from_mode(0o755))?)
}

fn apt_install(packages: &[&str]) -> Result<()> {
    let apt_get = |words: &[&str]| {
        let mut command = Command::new("apt-get");
        command.env("DEBIAN_FRONTEND", "noninteractive").env("PATH", path_with_daemons());
        command.arg("-qq").args(words).status()
    };
    // Its status is not checked, since one unreachable source need not matter.
    apt_get(&["update"])?;
    crate::signals::check()?;
    let install = ["install", "--no-install-recommends", "-o", "DPkg::Lock::Timeout=300"];
    let status = apt_get(&[&install, packages].concat())?;
    ensure!(status.success(), "apt-get could not install {}", packages.join(" "));
    Ok(())
}
