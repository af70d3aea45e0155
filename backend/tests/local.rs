//! The local queue with real processes. This program is also their shepherd and their supervisor.

use std::{
    env, fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
    thread,
    time::{Duration, Instant},
};

use nix::{sys::signal, unistd::Pid};
use sendoff_backend::{
    Backend, Control, End, Launch, Phase, Program, Queued, ROLE_MARKER, Report, Settings,
    Submitted,
    local::{self, Local},
    tree,
};
use sendoff_store::{Stat, process::host};

const DONE: Phase = Phase::Ended(End::Exited(0));

type Test = fn(&Path);

const TESTS: &[(&str, Test)] = &[
    ("a_killed_shepherd_is_a_node_failure", a_killed_shepherd_is_a_node_failure),
    ("submitters_share_the_cpus", submitters_share_the_cpus),
    ("begin_needs_no_submitter", begin_needs_no_submitter),
    ("a_damaged_queue_keeps_its_running_jobs", a_damaged_queue_keeps_its_running_jobs),
    ("an_instant_control_is_not_lost", an_instant_control_is_not_lost),
    ("a_job_outlives_the_job_that_submitted_it", a_job_outlives_the_job_that_submitted_it),
    ("a_waiting_job_lends_its_cpu", a_waiting_job_lends_its_cpu),
    ("a_bad_rank_ends_the_others", a_bad_rank_ends_the_others),
    ("a_job_requeues_itself", a_job_requeues_itself),
    ("a_missing_program_never_starts", a_missing_program_never_starts),
];

fn main() -> ExitCode {
    let args: Vec<String> = env::args().skip(1).collect();
    if args.first().is_some_and(|first| first == ROLE_MARKER) {
        return ExitCode::from(play(&args[1..]) as u8);
    }
    let has = |flag: &str| args.iter().any(|arg| arg == flag);
    let filters: Vec<_> =
        args.iter().filter(|arg| !arg.starts_with('-') && *arg != "terse").collect();
    for (name, test) in TESTS {
        if has("--ignored")
            || !(filters.is_empty() || filters.iter().any(|filter| name.contains(*filter)))
        {
            continue;
        }
        if has("--list") {
            println!("{name}: test");
            continue;
        }
        let (dir, start) = (tempfile::tempdir().unwrap(), Instant::now());
        test(dir.path());
        println!("test {name} ... ok ({:.0?})", start.elapsed());
    }
    ExitCode::SUCCESS
}

fn play(role: &[String]) -> i32 {
    let here = env::current_dir().unwrap();
    match role.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [sendoff_backend::LOCAL_ROLE, ..] => return local::main(&role[1..]).unwrap_or(1),
        ["shell", line] => panic!("{}", Command::new("bash").args(["-c", line]).exec()),
        ["submit", begin, line] => {
            drop(submit(&here, &["shell", line], |launch| {
                launch.settings.begin = Some(begin.into())
            }));
            tree::kill_all();
        }
        ["wait"] => {
            let child = shell(&here, "true");
            let _guards = [local::lend_slot().unwrap(), local::lend_slot().unwrap()];
            reaches(&here, &child, DONE);
        }
        ["requeue"] => {
            let allocation = local::allocation().unwrap();
            assert!(allocation.rank_info().restarts == 2 || allocation.requeue(false).unwrap());
        }
        ["catch"] => {
            let mut signals = signal_hook::iterator::Signals::new([10, 15]).unwrap();
            return signals.forever().next().unwrap();
        }
        _ => panic!("{role:?}"),
    }
    0
}

/// Submits to a machine with one CPU.
fn submit(dir: &Path, role: &[&str], adjust: impl FnOnce(&mut Launch)) -> Queued {
    let own = tempfile::tempdir_in(dir).unwrap().keep();
    let mut launch = Launch {
        numbers: None,
        default_name: None,
        settings: Settings::default(),
        script: own.join("script"),
        log_dir: own.clone(),
        slots: None,
        first_unit: sendoff_store::id::generate(),
        program: Program { path: env::current_exe().unwrap(), args: Vec::new(), env: Vec::new() },
        role: role.iter().map(|word| word.to_string()).collect(),
        locate: "sendoff_dir=.".into(),
        env: vec![("SENDOFF_LOCAL_CPUS".into(), "1".into())],
        env_file: own.join("env"),
        cwd: dir.to_owned(),
        after: Vec::new(),
        follows: None,
    };
    adjust(&mut launch);
    let local = Local::new(dir);
    fs::write(&launch.env_file, format!("PATH={}\0", env::var("PATH").unwrap())).unwrap();
    fs::write(&launch.script, local.render(&launch).unwrap()).unwrap();
    let Submitted::Accepted(receipt) = local.submit(&launch).unwrap() else {
        panic!("the queue is full")
    };
    assert_eq!(local.find(&launch).unwrap().as_ref(), Some(&receipt));
    Queued { id: receipt.all()[0].clone(), script: launch.script.into(), owner: 0 }
}

fn shell(dir: &Path, line: &str) -> Queued {
    submit(dir, &["shell", line], |_| ())
}

/// Submits from a process that then exits.
fn submit_elsewhere(dir: &Path, begin: &str, line: &str) {
    let mut command = Command::new(env::current_exe().unwrap());
    let output =
        command.args([ROLE_MARKER, "submit", begin, line]).current_dir(dir).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[track_caller]
fn until<T>(mut found: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(value) = found() {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out");
        thread::sleep(Duration::from_millis(2));
    }
}

fn report(dir: &Path, job: &Queued) -> Report {
    Local::new(dir).query(std::slice::from_ref(job), true).unwrap().remove(0)
}

#[track_caller]
fn reaches(dir: &Path, job: &Queued, phase: Phase) -> Option<u32> {
    until(|| match report(dir, job) {
        Report::Known(status) if status.phase == phase => Some(status.restarts),
        Report::Known(status) if !matches!(status.phase, Phase::Ended(_)) => None,
        other => panic!("{other:?} is not {phase:?}"),
    })
}

fn control(dir: &Path, job: &Queued, control: Control) {
    Local::new(dir).control(std::slice::from_ref(job), &control).unwrap();
}

#[track_caller]
fn number_in(dir: &Path, name: &str) -> u32 {
    until(|| fs::read_to_string(dir.join(name)).ok()?.trim().parse().ok())
}

fn queue_file(dir: &Path) -> PathBuf {
    dir.join("local").join(host()).join("queue.json")
}

fn a_killed_shepherd_is_a_node_failure(dir: &Path) {
    let first = shell(
        dir,
        "(setsid sleep 60 & echo $! >left); (env -i sleep 60 & echo $! >bare); sleep 60",
    );
    let second = shell(dir, "true");
    let strays = ["left", "bare"].map(|name| number_in(dir, name));
    let queue: serde_json::Value =
        serde_json::from_slice(&fs::read(queue_file(dir)).unwrap()).unwrap();
    let shepherd = queue["entries"][0]["run"]["shepherd"]["pid"].as_i64().unwrap();
    signal::kill(Pid::from_raw(shepherd as i32), signal::SIGKILL).unwrap();
    reaches(dir, &first, Phase::Ended(End::NodeFailure));
    assert!(strays.into_iter().all(|pid| Stat::of(pid).is_none()));
    reaches(dir, &second, DONE);
}

fn submitters_share_the_cpus(dir: &Path) {
    let line = "mkdir busy || touch clash; sleep 0.05; rmdir busy; echo >>done";
    thread::scope(|scope| {
        (0..6).for_each(|_| drop(scope.spawn(|| submit_elsewhere(dir, "now", line))))
    });
    until(|| fs::read(dir.join("done")).ok().filter(|lines| lines.len() == 6));
    assert!(!dir.join("clash").exists());
}

fn begin_needs_no_submitter(dir: &Path) {
    let late =
        submit(dir, &["shell", "true"], |launch| launch.settings.begin = Some("now+1hour".into()));
    let start = Instant::now();
    submit_elsewhere(dir, "now+1", "echo 1 >ran");
    number_in(dir, "ran");
    assert!(start.elapsed() >= Duration::from_millis(990));
    control(dir, &late, Control::Cancel);
    until(|| {
        fs::read_to_string(queue_file(dir)).unwrap().contains(r#""alarm":null"#).then_some(())
    });
}

fn a_damaged_queue_keeps_its_running_jobs(dir: &Path) {
    let running = shell(dir, "echo $$ >pid; sleep 60");
    let pid = number_in(dir, "pid");
    let unsound = br#"{"format":1,"last_id":1,"alarm":null,"entries":[{"id":1,"first":9}]}"#;
    for damage in [&b""[..], b"{\"format\":1,\"last", b"\xff\0", unsound] {
        let pending = shell(dir, "true");
        fs::write(queue_file(dir), damage).unwrap();
        assert_eq!(report(dir, &pending), Report::Gone);
        reaches(dir, &running, Phase::Active);
    }
    control(dir, &running, Control::Cancel);
    reaches(dir, &running, Phase::Ended(End::Cancelled));
    assert!(Stat::of(pid).is_none());
    fs::write(queue_file(dir), r#"{"format":2}"#).unwrap();
    assert!(Local::new(dir).query(&[], true).unwrap_err().to_string().contains("newer format"));
}

fn an_instant_control_is_not_lost(dir: &Path) {
    for round in 0..20 {
        let job = submit(dir, &["catch"], |_| ());
        thread::sleep(Duration::from_micros(400 * round));
        let (order, end) =
            [(Control::Cancel, End::Cancelled), (Control::Signal(10), End::Exited(10))]
                [round as usize % 2]
                .clone();
        control(dir, &job, order);
        reaches(dir, &job, Phase::Ended(end));
    }
}

fn a_job_outlives_the_job_that_submitted_it(dir: &Path) {
    for round in 0..10 {
        let line = format!("until [ -e gate ]; do sleep 0.01; done; echo 1 >ran{round}");
        // In a queue of its own the child starts at once, so its shepherd is below the parent.
        let nested = dir.join(round.to_string());
        fs::create_dir(&nested).unwrap();
        let parent = submit(dir, &["submit", "now", &line], |launch| launch.cwd = nested.clone());
        reaches(dir, &parent, DONE);
        fs::write(nested.join("gate"), "").unwrap();
        number_in(&nested, &format!("ran{round}"));
    }
}

fn a_waiting_job_lends_its_cpu(dir: &Path) {
    reaches(dir, &submit(dir, &["wait"], |_| ()), DONE);
}

fn a_bad_rank_ends_the_others(dir: &Path) {
    let line = "if ((SENDOFF_LOCAL_RANK)); then until [ -s pid ]; do sleep 0.01; done; exit 7; fi; echo $$ >pid; sleep 60";
    let job = submit(dir, &["shell", line], |launch| launch.settings.nodes = Some(2));
    reaches(dir, &job, Phase::Ended(End::Exited(7)));
    assert!(Stat::of(number_in(dir, "pid")).is_none());
}

fn a_job_requeues_itself(dir: &Path) {
    assert_eq!(reaches(dir, &submit(dir, &["requeue"], |_| ()), DONE), Some(2));
}

fn a_missing_program_never_starts(dir: &Path) {
    let job = submit(dir, &[], |launch| {
        (launch.program.path, launch.slots) = (dir.join("gone"), Some(1 << 40))
    });
    reaches(dir, &job, Phase::Ended(End::NeverStarted));
    assert!(
        fs::read_to_string(job.script.with_file_name("1_0.log")).unwrap().contains("cannot start")
    );
}
