//! A program's own shared libraries are frozen with it.
//!
//! Every job here is in a folder whose name has spaces and a colon.
#![cfg(target_env = "gnu")]

#[path = "../common/mod.rs"]
mod common;
mod project;

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    os::unix::fs::symlink,
    path::PathBuf,
    process::{Command, Stdio},
    time::{Duration, SystemTime},
};

use anyhow::Result;
use common::{await_quiet, files_in, until};
use project::{Project, names_in, output};

const RUNPATH: &str = "-Wl,--enable-new-dtags";
const OLD_RPATH: &str = "-Wl,--disable-new-dtags";

/// A job that waits during `rebuild` runs the old code, and the next one the new, even once the
/// project has gone.
fn assert_frozen(
    project: &Project,
    rebuild: impl Fn() -> Result<()>,
    words: [&str; 2],
) -> Result<()> {
    let old = project.run("submit")?;
    rebuild()?;
    let new = project.run("submit")?;
    assert_eq!(project.release(&old)?, words[0]);
    project.remove()?;
    assert_eq!(project.release(&new)?, words[1]);
    Ok(())
}

/// The only snapshot's launcher and its directory.
fn snapshot(project: &Project) -> [PathBuf; 2] {
    let (bin, names) = (project.folder.join("bin"), names_in(project.folder.join("bin")));
    assert_eq!(names, [names[0].clone(), format!("{}.d", names[0])]);
    [bin.join(&names[0]), bin.join(&names[1])]
}

fn frozen_libraries(project: &Project) -> Vec<String> {
    names_in(snapshot(project)[1].join("sendoff-libraries"))
}

/// One library in the build folder, found as under `cargo run`.
fn as_cargo_runs_it() -> Result<Project> {
    let mut project = Project::new()?;
    project.search = vec![project.path("target/debug/deps")];
    project.library("target/debug/deps/libone.so", "old", &[])?;
    project.link(&["-L@target/debug/deps", "-lone"])?;
    Ok(project)
}

/// A program without a build id, whose old-style rpath also leads to a library that is not its own.
fn with_an_old_rpath() -> Result<Project> {
    let project = Project::new()?;
    project.library("native/libone.so", "old", &[])?;
    project.library("../site/libsite.so", "site", &[])?;
    project.library("../links/libplain.so", "plain", &[])?;
    symlink(project.path("native/libone.so"), project.path("../links/libone.so"))?;
    // The project is removed, so these paths must not lead through it.
    let [links, site] =
        ["../links", "../site"].map(|dir| project.path(dir).canonicalize().unwrap());
    let rpath = format!("-Wl,-rpath,{}:@native:{}", links.display(), site.display());
    let libraries = ["-L@../links", "-L@../site", "-lone", "-lplain", "-lsite"];
    project.link(&[&libraries[..], &[OLD_RPATH, &rpath, "-Wl,--build-id=none"]].concat())?;
    Ok(project)
}

#[test]
fn a_versioned_library_by_an_origin_runpath_and_its_own_library() -> Result<()> {
    let project = Project::new()?;
    project.library("../lib/inner/libinner.so", "inner-old", &[])?;
    let build = |version: &str, word| {
        let inner = ["-L@../lib/inner", "-linner", RUNPATH, "-Wl,-rpath,$ORIGIN/inner"];
        let flags = [&inner[..], &["-Wl,-soname,libouter.so.1"]].concat();
        project.library(&format!("../lib/libouter.so.{version}"), word, &flags)?;
        let _ = fs::remove_file(project.path("../lib/libouter.so.1"));
        anyhow::Ok(symlink(format!("libouter.so.{version}"), project.path("../lib/libouter.so.1"))?)
    };
    build("1.0", "outer-old")?;
    project.link(&["@../lib/libouter.so.1", RUNPATH, "-Wl,-rpath,$ORIGIN/../../../../lib"])?;
    project.run("submit")?;
    assert_eq!(frozen_libraries(&project), ["libinner.so", "libouter.so.1"]);
    let rebuild = || {
        project.library("../lib/inner/libinner.so", "inner-new", &[])?;
        build("1.1", "outer-new")
    };
    assert_frozen(&project, rebuild, ["inner-old outer-old", "inner-new outer-new"])
}

#[test]
fn a_library_in_the_build_folder() -> Result<()> {
    let project = as_cargo_runs_it()?;
    let findings = project.run("doctor")?;
    assert!(
        findings.contains("copies of libone.so") && !findings.contains("Problem"),
        "{findings}"
    );
    // Some shells drop a variable with such a name.
    assert_eq!(output(project.command("variable").env("odd.name", "kept"))?, "kept");
    let rebuild = || project.library("target/debug/deps/libone.so", "new", &[]);
    assert_frozen(&project, rebuild, ["old", "new"])
}

#[test]
fn an_old_rpath_no_longer_leads_to_the_original() -> Result<()> {
    let project = with_an_old_rpath()?;
    project.run("submit")?;
    assert_eq!(frozen_libraries(&project), ["libone.so"]);
    let rebuild = || project.library("native/libone.so", "new", &[]);
    assert_frozen(&project, rebuild, ["old plain site", "new plain site"])
}

/// The outer library is no part of the project, but would lead a job back to the inner one.
#[test]
fn a_library_with_symbol_versions_that_another_needs_by_its_path() -> Result<()> {
    let project = Project::new()?;
    project.write("versions", "V1 { global: *; };")?;
    let build =
        |word| project.library("native/libinner.so", word, &["-Wl,--version-script=@versions"]);
    build("old")?;
    project.library("../site/libouter.so", "outer", &["@native/libinner.so", "-DUSES=libinner"])?;
    project.link(&["@../site/libouter.so", "@native/libinner.so", "-Wl,--build-id=none"])?;
    assert_frozen(&project, || build("new"), ["old outer", "new outer"])
}

#[test]
fn a_library_with_two_names_stays_one_file() -> Result<()> {
    let project = Project::new()?;
    project.library("native/libone.so", "old", &[])?;
    symlink("libone.so", project.path("native/libtwo.so"))?;
    project.link(&["-L@native", "-lone", "-ltwo", RUNPATH, "-Wl,-rpath,@native"])?;
    let job = project.run("submit")?;
    assert!(snapshot(&project)[1].join("sendoff-libraries/libtwo.so").is_symlink());
    project.remove()?;
    assert_eq!(project.release(&job)?, "old");
    Ok(())
}

#[test]
fn a_library_without_code_is_frozen_too() -> Result<()> {
    let project = Project::new()?;
    project.write("data.c", "const int data = 1;")?;
    let mut cc = Command::new("cc");
    output(
        cc.args(["-shared", "-nostdlib", "data.c", "-o", "libdata.so"])
            .current_dir(project.path("")),
    )?;
    project.link(&["-L@", "-ldata", "-Wl,-rpath,@"])?;
    project.run("submit")?;
    assert_eq!(frozen_libraries(&project), ["libdata.so"]);
    Ok(())
}

#[test]
fn installed_libraries_leave_the_snapshot_a_single_file() -> Result<()> {
    let mut project = Project::new()?;
    project.write(".venv/pyvenv.cfg", "").and(project.write("env/conda-meta/history", ""))?;
    project.library(".venv/lib/libvenv.so", "venv", &[])?;
    project.library("env/lib/libconda.so", "conda", &[])?;
    project.library("../site/libsite.so", "site", &[])?;
    project.search = vec![project.path(".venv/lib"), project.path("../site")];
    let dirs = ["-L@.venv/lib", "-L@env/lib", "-L@../site", OLD_RPATH, "-Wl,-rpath,@env/lib"];
    project.link(&[&dirs[..], &["-lvenv", "-lconda", "-lsite"]].concat())?;
    assert_eq!(project.release(&project.run("submit")?)?, "conda site venv");
    let [snapshot] = &files_in(&project.folder.join("bin"))[..] else { panic!("several files") };
    assert!(fs::read(snapshot)? == fs::read(project.path(Project::PROGRAM))?);
    Ok(())
}

#[test]
fn a_library_that_changes_under_its_submitter_is_never_frozen_in_its_new_form() -> Result<()> {
    let (project, library) = (as_cargo_runs_it()?, "target/debug/deps/libone.so");
    let submit_after = |change: &dyn Fn() -> Result<()>| {
        let mut command = project.command("pause");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn()?;
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new())?;
        change()?;
        let ended = child.wait_with_output()?;
        anyhow::Ok(String::from_utf8([ended.stdout, ended.stderr].concat())?)
    };
    let job = submit_after(&|| project.library(library, "new", &[]))?;
    assert_eq!(project.release(job.trim())?, "old");

    let write_into = || {
        let mut file = File::options().append(true).open(project.path(library))?;
        Ok(std::io::Write::write_all(&mut file, b"more")?)
    };
    let refusal = submit_after(&write_into)?;
    assert!(refusal.contains("libone.so has been changed"), "{refusal}");

    // This library has been replaced before `main` begins.
    project.library("next/libone.so", "next", &[])?;
    let replace = r#"-DAT_LOAD=rename("@next/libone.so", "@target/debug/deps/libone.so")"#;
    project.library(library, "replaced", &[replace])?;
    let refusal = project.run("submit").unwrap_err().to_string();
    assert!(refusal.contains("start the program again"), "{refusal}");
    assert_eq!(project.executor().jobs().count(), 1);
    Ok(())
}

#[test]
fn a_job_that_submits_arrives_at_its_own_snapshot() -> Result<()> {
    let project = with_an_old_rpath()?;
    let job = project.run("nest")?;
    project.library("native/libone.so", "new", &[])?;
    assert_eq!(project.release(&job)?, "old plain site, old plain site");
    snapshot(&project);
    assert_eq!(names_in(project.folder.join("other/bin")), names_in(project.folder.join("bin")));
    Ok(())
}

#[test]
fn ssh_uploads_the_whole_snapshot_and_what_is_missing_of_it() -> Result<()> {
    let project = with_an_old_rpath()?;
    let stand_in = r#"sh -c 'for last; do :; done; exec sh -c "$last"' ssh"#;
    let submit = || {
        let home = project.path("../home/");
        output(project.command("ssh").env("SENDOFF_SSH", stand_in).env("HOME", home))
    };
    submit()?;
    fs::remove_file(snapshot(&project)[1].join("sendoff-libraries/libone.so"))?;
    let job = submit()?;
    project.remove()?;
    assert_eq!(project.release(&job)?, "old plain site");
    // The agent has made no snapshot of another name.
    snapshot(&project);
    Ok(())
}

#[test]
fn gc_keeps_and_removes_a_snapshot_whole() -> Result<()> {
    let project = as_cargo_runs_it()?;
    let gc = || project.executor().gc(Duration::ZERO).unwrap();
    let job = project.run("submit")?;
    let ([launcher, dir], bin) = (snapshot(&project), project.folder.join("bin"));
    let files = files_in(&bin);
    assert!(gc().snapshots.is_empty());

    // These are the marks of a collector that is about to remove the snapshot.
    let marks = project.folder.join(".gc/other");
    names_in(&bin).iter().try_for_each(|name| fs::create_dir_all(marks.join(name)))?;
    let second = project.run("submit")?;
    assert!(names_in(&marks).is_empty());
    assert_eq!([project.release(&job)?, project.release(&second)?], ["old", "old"]);

    let mut running = Command::new(&launcher);
    running.args(["pause", "unused"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut running = running.current_dir(project.path("")).spawn()?;
    BufReader::new(running.stdout.as_mut().unwrap()).read_line(&mut String::new())?;
    until("the jobs are removed", || gc().kept == 0);
    assert!(gc().snapshots.is_empty() && files_in(&bin) == files);
    running.kill().and_then(|()| running.wait())?;

    await_quiet(&project.folder);
    let bytes: u64 = files.iter().map(|file| fs::metadata(file).unwrap().len()).sum();
    let garbage = gc();
    assert_eq!((garbage.snapshots, garbage.bytes), (vec![launcher], bytes));
    assert!(!dir.exists() && names_in(&bin).is_empty());
    Ok(())
}

#[test]
fn gc_tidies_what_a_killed_writer_left() -> Result<()> {
    let project = as_cargo_runs_it()?;
    let gc = || project.executor().gc(Duration::ZERO).unwrap();
    let backdate = |path: &PathBuf| File::open(path)?.set_modified(SystemTime::UNIX_EPOCH);
    let job = project.run("submit")?;
    let draft = snapshot(&project)[1].join("sendoff-libraries/.tmp.libone.so.0");
    fs::write(&draft, "half").and_then(|()| backdate(&draft))?;
    let half = project.folder.join(format!("bin/{}.d", "0".repeat(32)));
    fs::create_dir(&half).and_then(|()| fs::write(half.join("program"), "whole"))?;
    assert!(gc().snapshots.is_empty() && !draft.exists());

    [half.join("program"), half.clone()].iter().try_for_each(backdate)?;
    assert_eq!(gc().snapshots, [half]);
    assert_eq!(project.release(&job)?, "old");
    Ok(())
}
