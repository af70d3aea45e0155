//! The `sendoff` command on a real Slurm.

use std::{
    fs,
    process::{Command, Stdio},
};

use anyhow::Result;
use sendoff::{Failure, Options, State, Value};
use sendoff_integration::{
    Bed, Nodes,
    probe::{Probe, assert_says},
    setting, slurm,
    submitter::{intercept, output},
    until, until_some,
};
use serde_json::json;

/// The command, in the bed's folder. `line` has no quotes.
fn sendoff(bed: &Bed, line: &str) -> Command {
    let mut command = Command::new(setting("CLI").expect("integration/run builds the command"));
    command.args(["--executor", "slurm", "--folder"]).arg(bed.folder());
    command.args(line.split_whitespace()).current_dir(bed.path("")).env_remove("SENDOFF_QUIET");
    command
}

/// The start of a line that submits with the bed's placement, and `options` on top of it.
fn placed(bed: &Bed, verb: &str, options: Options) -> String {
    let options = json!(bed.options().merge(options));
    let flag = |name: &str| Some(format!(" --{name}={}", options.get(name)?).replace('"', ""));
    let names = ["partition", "account", "constraint", "nodelist", "cpus"];
    std::iter::once(verb.to_owned()).chain(names.into_iter().filter_map(flag)).collect()
}

fn json_lines(bed: &Bed, line: &str) -> Vec<Value> {
    let printed = output(&mut sendoff(bed, &format!("--json {line}")));
    printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Takes the node from the script once it is at work, gives it back, and lets the script end.
fn preempt(bed: &Bed, node: &Nodes, item: &str) -> Result<()> {
    until("the script works", || bed.path(&format!("working.{item}")).exists());
    let probe = Probe::new(bed, "high");
    let high = bed.with(node.high()).submit(probe.plain())?;
    probe.await_attempt(1);
    assert_eq!(json_lines(bed, &format!("status {item}"))[0]["state"], "pending");
    fs::write(bed.path("gate"), "")?;
    probe.open();
    Ok(high.result().map(drop)?)
}

fn assert_has_resumed(result: &Value) {
    let number = |name: &str| result[name].as_u64().unwrap();
    assert!(number("first") > 0, "it started over: {result}");
    assert_eq!(number("total"), (0..number("steps")).sum::<u64>());
}

fn bed_with_script() -> Result<(Bed, Nodes)> {
    let bed = Bed::new("slurm");
    fs::write(bed.path("resumable.py"), include_str!("resumable.py"))?;
    Ok((bed, Nodes::take(1)))
}

on_slurm! {
fn run_follows_a_python_script_through_a_preemption() {
    let (bed, node) = bed_with_script()?;
    let line = placed(&bed, "run", node.low()) + " --resumable --key k -- python3 resumable.py TERM";
    let run = sendoff(&bed, &line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let id = until_some("it is submitted", || bed.find("k").ok()).id().to_string();
    preempt(&bed, &node, &id)?;

    let run = run.wait_with_output()?;
    assert_eq!(run.status.code(), Some(0), "{run:?}");
    assert_eq!(String::from_utf8(run.stdout)?, "attempt 1 begins\nattempt 2 resumes\n");
    assert_says(&String::from_utf8(run.stderr)?, &["was interrupted: preempted"]);
    assert_has_resumed(&json_lines(&bed, "result k")[0]);
    let status = json_lines(&bed, "status k").remove(0);
    assert_eq!((&status["state"], &status["attempts"]), (&json!("completed"), &json!(2)));
    let by_slurms_id = format!("status {}", status["scheduler_id"].as_str().unwrap());
    assert_says(&output(&mut sendoff(&bed, &by_slurms_id)), &[&id, "preempted"]);
    let events = json_lines(&bed, "events k");
    let events: Vec<&str> = events.iter().filter_map(|event| event["event"].as_str()).collect();
    assert_eq!(events, ["queue", "start", "interrupt", "finish", "requeue", "start", "finish"]);
    Ok(())
}

fn a_packed_sweep_of_a_python_script_saves_at_its_own_signal() {
    let (bed, node) = bed_with_script()?;
    fs::write(bed.path("sweep.csv"), "signal\nUSR1\nUSR1\n")?;
    let line = " --resumable --stop-signal USR1 --each sweep.csv --workers 1 -- python3 resumable.py {signal}";
    let id = output(&mut sendoff(&bed, &(placed(&bed, "submit", node.low()) + line)));
    preempt(&bed, &node, &format!("{id}_0"))?;

    let items = json_lines(&bed, &format!("result {id} --timeout 4m"));
    assert_has_resumed(&items[0]["result"]);
    assert_eq!(items[1]["result"], json!({ "first": 0, "steps": 0, "total": 0 }));
    Ok(())
}

fn a_held_job_is_explained_updated_and_released() {
    let bed = Bed::new("slurm");
    let submit = placed(&bed, "submit", Options::new());
    let script = output(&mut sendoff(&bed, &format!("{submit} --dry-run -t 90s --mem 0.1GB -- true")));
    assert_says(&script, &["#SBATCH --time=00:02:00", "#SBATCH --mem=103M"]);
    assert_says(&output(&mut sendoff(&bed, &format!("{submit} --test-only -- true"))), &["to start at"]);
    let refused = sendoff(&bed, &format!("{submit} --test-only -p nowhere -- true")).output()?;
    assert_eq!((refused.status.code(), bed.jobs().count()), (Some(5), 0));

    let id = output(&mut sendoff(&bed, &format!("{submit} --hold -t 5 -- true")));
    assert_says(&output(&mut sendoff(&bed, "ls")), &["held by its owner", "JobHeldUser"]);
    output(&mut sendoff(&bed, &format!("update {id} -t 7")));
    assert_eq!(sendoff(&bed, &format!("update {id} -t 9 -p nowhere")).output()?.status.code(), Some(5));
    assert_eq!(crate::field(&bed.attach::<Value>(&id)?, "TimeLimit")?, "7:00");
    output(&mut sendoff(&bed, &format!("release {id}")));
    assert_eq!(json_lines(&bed, &format!("wait {id} --timeout 4m"))[0]["state"], "completed");
    Ok(())
}

fn a_listing_costs_one_query_whatever_slurm_answers() {
    let bed = Bed::new("slurm");
    let submit = placed(&bed, "submit", Options::new()) + " --hold -- true";
    let ids: Vec<String> = (0..5).map(|_| output(&mut sendoff(&bed, &submit))).collect();
    let list = |line: &str, squeue: &str| -> Result<_> {
        fs::write(bed.path("queries"), "")?;
        let path = intercept(&bed, "squeue", &format!("echo >> queries; {squeue}"));
        let listed = sendoff(&bed, line).env("PATH", path).output()?;
        let lines = String::from_utf8(listed.stdout)?;
        let state = |line| serde_json::from_str(line).map(|info: sendoff::Info| info.state);
        let states = lines.lines().map(state).collect::<Result<Vec<_>, _>>()?;
        Ok((listed.status.code(), states, fs::read(bed.path("queries"))?.len()))
    };
    let held = vec![State::Held; 5];
    assert_eq!(list("ls --json", "real \"$@\"")?, (Some(0), held.clone(), 1));
    let silent = "echo 'slurm_load_jobs error: Unable to contact slurm controller' >&2; exit 1";
    assert_eq!(list("ls --json", silent)?, (Some(4), held, 1));

    // Slurm forgets a job only minutes after its end, which an empty listing stands in for.
    for id in &ids {
        slurm(&["scancel", &bed.attach::<Value>(id)?.scheduler_id()?.unwrap()]);
    }
    until("the forgotten jobs have ended", || {
        let (code, states, queries) = list("ls --json", "true").unwrap();
        assert_eq!((code, queries), (Some(0), 1));
        states.iter().all(|state| state.is_finished())
    });
    Ok(())
}

fn a_wait_says_why_its_job_cannot_start() {
    let bed = Bed::new("slurm");
    let line = placed(&bed, "submit", Options::new().cpus(9_999));
    let submitted = sendoff(&bed, &line).args(["--", "true"]).output()?;
    if !submitted.status.success() {
        // A site with EnforcePartLimits refuses it at once, which says why too.
        assert_eq!(submitted.status.code(), Some(5));
        return Ok(());
    }
    let id = String::from_utf8(submitted.stdout)?;
    let said = fs::File::create(bed.path("said"))?;
    let mut waiter = sendoff(&bed, &format!("wait {id}")).stdout(Stdio::null()).stderr(said).spawn()?;
    let is_told = || fs::read_to_string(bed.path("said")).unwrap().contains("is unlikely to start");
    until("the waiter is told", is_told);
    output(&mut sendoff(&bed, &format!("cancel {id}")));
    assert_eq!(waiter.wait()?.code(), Some(1));
    assert_says(&fs::read_to_string(bed.path("said"))?, &["more than its partition allows"]);
    Ok(())
}

fn a_slow_controller_is_named_once_and_waited_for() {
    let bed = Bed::new("slurm");
    let notice = "has not answered for 10";
    let slow = format!(r#"until grep -q '{notice}' said; do sleep 0.1; done; sleep 1; real "$@""#);
    let mut run = sendoff(&bed, &placed(&bed, "run", Options::new()));
    run.env("PATH", intercept(&bed, "sbatch", &slow)).stderr(fs::File::create(bed.path("said"))?);
    assert_eq!(output(run.args(["--", "echo", "done"])), "done");
    assert_eq!(fs::read_to_string(bed.path("said"))?.matches(notice).count(), 1);
    Ok(())
}

fn a_worker_that_starts_as_it_is_unblocked_is_no_error() {
    let bed = Bed::new("slurm");
    let line = placed(&bed, "submit --hold --array 0-1", Options::new());
    let parent = output(sendoff(&bed, &line).args(["--", "true"]));
    let line = placed(&bed, &format!("submit --workers 1 --each-result {parent}"), Options::new());
    let child = output(sendoff(&bed, &line).args(["--setup", "touch started; sleep 600", "--", "true"]));
    // The first call stands for another process's.
    let twice = r#"[ "$1" != update ] || { real "$@"; until [ -e started ]; do sleep 0.1; done; }; real "$@""#;
    let path = intercept(&bed, "scontrol", twice);
    output(sendoff(&bed, &format!("prune {parent}_0")).env("PATH", path));
    assert!(bed.path("started").exists());
    output(&mut sendoff(&bed, &format!("cancel {child} {parent}")));
    Ok(())
}

fn a_cancel_that_did_not_reach_slurm_is_repeated_by_the_next() {
    let bed = Bed::new("slurm");
    let silent = "echo 'error: Unable to contact slurm controller' >&2; exit 1";
    let path = ["squeue", "scancel"].map(|name| intercept(&bed, name, silent))[0].clone();
    for is_by_id in [true, false] {
        let line = placed(&bed, "submit --hold", Options::new());
        let id = output(sendoff(&bed, &line).args(["--", "true"]));
        let scheduler_id = bed.attach::<Value>(&id)?.scheduler_id()?.unwrap();
        let state = || slurm(&["squeue", "-hO", "State", "-t", "all", "-j", &scheduler_id]);
        let unheard = |line: &str| sendoff(&bed, line).env("PATH", &path).output();
        let cancel = format!("cancel {id}");
        let codes = [unheard(&cancel)?.status.code(), unheard(&cancel)?.status.code()];
        assert_eq!((codes, &*state()), ([Some(4); 2], "PENDING"));
        output(&mut sendoff(&bed, if is_by_id { &cancel } else { "cancel --all" }));
        assert_eq!((&*state(), unheard(&cancel)?.status.code()), ("CANCELLED", Some(0)));
    }
    Ok(())
}

// With `--moosefs`, the one look comes too early to give the job an outcome.
fn one_look_at_an_ended_job_keeps_its_cause() {
    let bed = Bed::new("slurm");
    let mut submit = sendoff(&bed, &placed(&bed, "submit", Options::new()));
    let id = output(submit.args(["--", "sh", "-c", "until [ -e go ]; do sleep 0.1; done; kill -9 $PPID"]));
    let scheduler_id = json_lines(&bed, &format!("status {id}"))[0]["scheduler_id"].clone();
    fs::write(bed.path("go"), "")?;
    let state = || slurm(&["squeue", "-hO", "State", "-t", "all", "-j", scheduler_id.as_str().unwrap()]);
    until("the job has ended", || state().trim() == "FAILED");
    sendoff(&bed, &format!("status {id}")).output()?;

    intercept(&bed, "sacct", "");
    sendoff(&bed, &format!("wait {id}")).env("PATH", intercept(&bed, "squeue", "")).output()?;
    assert_eq!(bed.attach::<Value>(&id)?.info()?.failure, Some(Failure::Signal { signal: 9 }));
    Ok(())
}
}
