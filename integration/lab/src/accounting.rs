//! Starts MariaDB and slurmdbd, and enters the cluster's accounts and users.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::{
    config::{self, Host},
    description::Description,
    folder::Folder,
    network::Loopback,
    wait,
};

pub fn start(
    folder: &Folder,
    description: &Description,
    host: &Host,
    loopback: &Loopback,
) -> Result<()> {
    let password = folder.output(&["mcookie"])?;
    start_database(folder, host.ports.database, &password)?;
    folder.write("slurmdbd.conf", &config::slurmdbd_conf(host, &password), 0o600)?;
    folder.run("start.log", &loopback.wrap(&["slurmdbd"]))?;
    wait::for_startup(folder.see_logs("slurmdbd did not start"), || {
        folder.output(&["sacctmgr", "list", "cluster"]).is_ok()
    })?;

    let add =
        |what: &[&str]| folder.run("sacctmgr.log", &[&["sacctmgr", "-i", "add"], what].concat());
    add(&["cluster", &description.name])?;
    for account in description.users.iter().map(|user| &user.account).collect::<BTreeSet<_>>() {
        add(&["account", account])?;
    }
    for user in &description.users {
        add(&["user", &user.name, &format!("account={}", user.account)])?;
    }
    Ok(())
}

fn start_database(folder: &Folder, port: u16, password: &str) -> Result<()> {
    let (data, socket) = (folder.flag("--datadir", "db"), folder.flag("--socket", "run/mariadb"));
    let common = [
        "--no-defaults",
        "--user=root",
        &data,
        "--skip-name-resolve",
        "--innodb-log-file-size=16M",
    ];
    folder.run(
        "mariadb.log",
        &[&["mariadb-install-db"], &common[..], &["--skip-test-db"]].concat(),
    )?;

    let (port, pid_file) = (format!("--port={port}"), folder.flag("--pid-file", "run/mariadb.pid"));
    let own = ["--bind-address=127.0.0.1", &port, &socket, "--innodb-flush-log-at-trx-commit=0"];
    let server = [&["mariadbd"], &common[..], &own, &[&pid_file]].concat();
    folder.spawn_daemon("mariadb", &server, None)?;

    let client = ["mariadb", "--no-defaults", &socket, "-e"];
    wait::for_startup(folder.see_logs("MariaDB did not start"), || {
        folder.output(&[&client[..], &["select 1"]].concat()).is_ok()
    })?;
    // Through a file, since every user can read a command line.
    let grant = format!("grant all on *.* to slurm@'127.0.0.1' identified by '{password}';\n");
    folder.write("grant.sql", &grant, 0o600)?;
    folder.run("mariadb.log", &[&client[..], &["source grant.sql"]].concat())
}
