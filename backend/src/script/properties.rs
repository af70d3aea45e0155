//! Any text reaches the job unchanged through each back end's script and a real bash, or is refused.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::symlink,
    path::Path,
    process::{Command, Stdio},
};

use sendoff_testing::{Rng, cases, pick, text};

use super::{quote, tests::launch};
use crate::{Backend, Launch, ROLE_MARKER, Settings, Slurm, flux::Flux, local::Local};

/// The job's program, as `bash -c`: it writes down what it was given.
const PROGRAM: &str = r#"printf '%s\0' "$@" "$SET_UP" "$(pwd -P; echo .)" >"$TOLD""#;
const SRUN: &str = r#"#!/bin/bash
shift 6; for ((at = 0; at < SRUN_ARGS; at++)); do printf '%s\0' "$1"; shift; done >"$TOLD.srun"; exec "$@""#;

fn words(random: &mut Rng) -> Vec<String> {
    (0..random.usize(..3)).map(|_| text(random)).collect()
}

fn told(path: &Path) -> Vec<String> {
    fs::read_to_string(path).unwrap().split_terminator('\0').map(String::from).collect()
}

/// What no process or path can be given.
fn without_zeros(text: String) -> String {
    text.replace('\0', "")
}

fn random_launch(random: &mut Rng, root: &Path, set_up: &str) -> Launch {
    let mut folder = |kind| {
        let dir = root.join(format!("{kind}{}", without_zeros(text(random)).replace('/', "")));
        fs::create_dir(&dir).map(|()| dir).unwrap()
    };
    let (dir, cwd) = (folder("logs"), folder("cwd"));
    let settings = Settings {
        name: Some(text(random)).filter(|_| random.bool()),
        comment: Some(text(random)).filter(|_| random.bool()),
        cwd: Some(cwd.clone()),
        setup: Some(vec![format!("export SET_UP={}", quote(set_up))]).filter(|_| random.bool()),
        teardown: Some(vec![format!("printf %s {}", quote(set_up))]).filter(|_| random.bool()),
        ..Settings::default()
    };
    let mut launch = Launch { cwd, ..launch(&dir, settings) };
    symlink("/bin/bash", &launch.program.path).unwrap();
    launch.program.args = ["--norc", "-c", PROGRAM, "program"].map(String::from).into();
    launch.role = words(random).into_iter().map(without_zeros).collect();
    launch
}

/// sbatch reads a directive's double quotes and backslashes as a shell does.
fn check_directives(script: &str, launch: &Launch) {
    let header = script.lines().skip(1).map_while(|line| line.strip_prefix("#SBATCH "));
    let read = |line| {
        let [word] = &shlex::split(line).unwrap()[..] else { panic!("{line}") };
        let (name, value) = word.split_once('=').unwrap_or((word, ""));
        (name.to_owned(), value.to_owned())
    };
    let mut directives: BTreeMap<String, String> = header.map(read).collect();
    assert_eq!(directives.remove("--job-name"), launch.settings.name);
    assert_eq!(directives.remove("--comment"), launch.settings.comment);
    assert_eq!(directives.remove("--chdir").as_deref(), launch.cwd.to_str());
    let output = directives.remove("--output").unwrap();
    let pieces: Vec<&str> = output.strip_suffix("/%j.log").unwrap().split("%%").collect();
    assert!(!pieces.iter().any(|piece| piece.contains(['%', '\\'])), "{output}");
    assert_eq!(Some(&*pieces.join("%")), launch.log_dir.to_str());
    assert!(directives.keys().eq(["--open-mode", "--requeue"]), "{directives:?}");
}

/// A refusal must name something that is wrong.
fn check_refusal(refusal: &str, launch: &Launch) {
    let Settings { name, comment, setup, teardown, srun_args, .. } = &launch.settings;
    let has_control = |text: &String| text.contains(char::is_control);
    let is_no_label = |text: &String| has_control(text) || text.trim().is_empty();
    let logs = launch.log_dir.display().to_string();
    let faults = [
        ("option name", name.iter().any(is_no_label)),
        ("option comment", comment.iter().any(is_no_label)),
        ("option cwd", has_control(&launch.cwd.display().to_string())),
        ("option setup", setup.iter().flatten().any(has_control)),
        ("option teardown", teardown.iter().flatten().any(has_control)),
        ("option srun_args", srun_args.iter().flatten().any(has_control)),
        ("choose another folder", has_control(&logs) || logs.contains('\\')),
    ];
    assert!(
        faults.iter().any(|&(words, is_wrong)| is_wrong && refusal.contains(words)),
        "{refusal}"
    );
}

#[test]
fn text_passes_through_every_script_or_is_refused_by_name() {
    let tools = tempfile::tempdir().unwrap();
    // A program that this process wrote would be busy while another thread forks.
    let mut writer = Command::new("sh");
    writer.args(["-c", r#"printf %s "$0" >srun && chmod +x srun"#, SRUN]).current_dir(&tools);
    assert!(writer.status().unwrap().success());
    let path = format!("{}:/usr/bin:/bin", tools.path().display());

    cases(150, |random| {
        let temporary = tempfile::tempdir().unwrap();
        let (root, set_up) =
            (temporary.path().canonicalize().unwrap(), without_zeros(text(random)));
        let mut launch = random_launch(random, &root, &set_up);
        let kind = pick(random, &["slurm", "slurm", "flux", "local"]);
        let srun_args = if kind == "slurm" { words(random) } else { Vec::new() };
        launch.settings.srun_args = Some(srun_args.clone());
        let backend: Box<dyn Backend> = match kind {
            "slurm" => Box::new(Slurm::default()),
            "flux" => Box::new(Flux::default()),
            _ => Box::new(Local::new(&root)),
        };
        let script = match crate::validate(&launch.settings).and_then(|()| backend.render(&launch))
        {
            Ok(script) => script,
            Err(refusal) => return check_refusal(&refusal.to_string(), &launch),
        };
        fs::write(&launch.script, &script).unwrap();

        let mut bash = Command::new("/bin/bash");
        bash.arg(&launch.script).arg("0").env_clear().stdin(Stdio::null());
        // Flux's script enters the directory itself.
        bash.current_dir(if kind == "flux" { &root } else { &launch.cwd });
        bash.env("TOLD", root.join("told")).env("SRUN_ARGS", srun_args.len().to_string());
        bash.envs([("PATH", &*path), ("FLUX_JOB_ID", "f1")]);
        let output = bash.env("LC_ALL", pick(random, &["C", "C.UTF-8"])).output().unwrap();
        assert!(output.status.success(), "{script}\n{output:?}");

        let expected = [ROLE_MARKER.to_owned()].into_iter().chain(launch.role.clone()).chain([
            launch.settings.setup.as_ref().map_or(String::new(), |_| set_up.clone()),
            format!("{}\n.", launch.cwd.display()),
        ]);
        assert_eq!(told(&root.join("told")), expected.collect::<Vec<_>>(), "{script}");
        if launch.settings.teardown.is_some() {
            let dir = launch.log_dir.join(if kind == "local" { "" } else { "0" });
            assert_eq!(fs::read_to_string(dir.join("stdout.log")).unwrap(), set_up);
        }
        if kind == "slurm" {
            assert_eq!(told(&root.join("told.srun")), srun_args);
            check_directives(&script, &launch);
        }
    });
}

#[test]
fn a_variable_passes_through_bash_or_is_refused_by_name() {
    let bash = |line: &str, env: &[(&str, &str)]| {
        let mut bash = Command::new("/bin/bash");
        bash.args(["--norc", "-c", line]).env_clear().envs(env.iter().copied());
        String::from_utf8(bash.stdin(Stdio::null()).output().unwrap().stdout).unwrap()
    };
    let lines = Some(vec!["true".to_owned()]);
    let dir = tempfile::tempdir().unwrap();
    let launch = launch(dir.path(), Settings { setup: lines, ..Settings::default() });
    let script = super::body(&launch, "0", "/usr/bin/env", super::BatchSignals::PassedOn);

    let own = bash("compgen -v", &[]);
    let others = ["PS1", "PS2", "OLDPWD", "BASH_XTRACEFD", "sendoff_dir", "sendoff_line", "HOME"];
    let mut passed = 0;
    // The script needs a PATH that works.
    for name in own.lines().chain(others).filter(|name| *name != "PATH") {
        let settings = Settings::from(crate::Options::new().env(name, "77x"));
        match crate::validate(&settings) {
            Err(refusal) => assert!(refusal.to_string().contains(name), "{refusal}"),
            Ok(()) => {
                let env = bash(&script, &[(name, "77x")]);
                assert!(env.lines().any(|line| line == format!("{name}=77x")), "{name}: {env}");
                passed += 1;
            }
        }
    }
    assert!(passed > 5, "{own}");
}
