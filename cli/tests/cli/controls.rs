//! Holding, requeueing, signalling and cancelling, and the verbs that follow all that.

use std::process::Stdio;

use expect_test::expect_file;
use sendoff::Value;

use crate::{Desk, until};

#[test]
fn a_held_job_is_updated_and_cancelled() {
    expect_file!["snapshots/held.txt"].assert_eq(&Desk::new().transcript(
        r#"
        sendoff submit -J h --hold -t 5 -a 0-1 -- true
        sendoff ls
        SENDOFF_QUIET=1 sendoff wait h --timeout 0
        SENDOFF_QUIET=1 sendoff watch --timeout 0
        SENDOFF_QUIET=1 sendoff result h_0 --timeout 0.1s
        sendoff update h
        sendoff update h -t 7
        sendoff status h_0 | grep -E '^(state|reason|time)'
        sendoff signal h USR1
        sendoff release h_0 && SENDOFF_QUIET=1 sendoff wait h_0
        SENDOFF_QUIET=1 sendoff result h --timeout 0
        sendoff cancel h nothing
        sendoff cancel h
        sendoff wait h
        sendoff cancel h h_0
        sendoff hold h
        sendoff restart --failed h --hold && sendoff ls h
        sendoff watch nothing
        "#,
    ));
}

#[test]
fn followers_see_a_resumable_command_through_a_requeue() {
    let desk = Desk::new();
    desk.write(
        "count",
        r#"trap 'echo 41 > $SENDOFF_DIR/saved; exit' USR2; trap 'touch heard' USR1; trap : TERM
           echo 1/4 > $SENDOFF_PROGRESS; eval "$GATED"; cat $SENDOFF_DIR/saved > $SENDOFF_RESULT"#,
    );
    desk.json("sendoff --json submit -J r --resumable --stop-signal USR2 -- sh count");
    let followers =
        ["logs -f r --stream stdout", "events -f r --json", "watch r --json"].map(|line| {
            let log = std::fs::File::create(desk.path(&line[..1])).unwrap();
            desk.program("sendoff")
                .args(line.split(' '))
                .stdout(log)
                .stderr(Stdio::null())
                .spawn()
                .unwrap()
        });
    let printed = |name: &str| std::fs::read_to_string(desk.path(name)).unwrap();
    until("it runs", || desk.path("running.1").exists());
    until("its progress is seen", || printed("w").contains(r#""progress":{"done":1,"total":4}"#));
    desk.json("sendoff signal r USR1");
    until("it hears the signal", || desk.path("heard").exists());
    desk.json("sendoff requeue --hold r");
    until("it is seen to be held", || printed("w").contains(r#""state":"held""#));
    desk.json("touch gate; sendoff release r");

    assert_eq!(desk.json("sendoff result r"), [41]);
    assert!(followers.map(|mut follower| follower.wait().unwrap().success()) == [true; 3]);
    assert_eq!(printed("l"), "attempt 1\nattempt 2\n");
    let words =
        |events: Vec<Value>| events.iter().map(|event| event["event"].clone()).collect::<Vec<_>>();
    let followed = words(desk.json("cat e"));
    assert_eq!(followed, words(desk.json("sendoff events r --json")));
    assert_eq!(
        followed,
        ["queue", "start", "interrupt", "finish", "requeue", "release", "start", "finish"]
    );
    assert_eq!(desk.json("tail -1 w")[0]["state"], "completed");
}

#[test]
fn the_folders_events_include_later_jobs_and_restarts() {
    let desk = Desk::new();
    desk.json("sendoff run -J one -- true");
    let follow = "sendoff events -f --json | head -9 > events";
    let mut follower = desk.program("bash").args(["-o", "pipefail", "-c", follow]).spawn().unwrap();
    until("the follower has begun", || desk.path("events").exists());
    desk.json("sendoff run -- true && sendoff restart one");
    assert!(follower.wait().unwrap().success(), "it did not notice that its reader had gone");
    let sorted = |line| desk.json(&format!("{line} | sort"));
    assert_eq!(sorted("cat events"), sorted("sendoff events --json"));
}

#[test]
fn more_jobs_than_waiters_are_all_waited_for() {
    let desk = Desk::new();
    desk.json("sendoff --json submit -J a --hold --array 0-39 --workers 1 --slots 4 -- true");
    let release = "until grep -qs 'is held' notices; do sleep 0.05; done; sendoff release a";
    let states = desk.json(&format!("({release}) & sendoff wait --json a_{{0..39}} 2>notices"));
    assert_eq!(states.iter().filter(|job| job["state"] == "completed").count(), 40);
}

#[test]
fn a_removed_job_does_not_end_the_wait_for_the_others() {
    for (verb, shape) in [("wait", ""), ("watch", ""), ("wait", "--array 0-3 --workers 1")] {
        let desk = Desk::new();
        desk.json(&format!("sendoff --json submit -J removed --hold {shape} -- true"));
        desk.json("sendoff --json submit -J kept --hold -- true");
        let id = desk.executor().find("removed").unwrap().id();
        let line = format!("sendoff {verb} --json removed kept >out 2>notices");
        let mut waiter = desk.program("bash").args(["-c", &line]).spawn().unwrap();
        let notices = || std::fs::read_to_string(desk.path("notices")).unwrap_or_default();
        until("it waits for both", || notices().matches("is held").count() == 2);
        desk.json(&format!("mv logs/jobs/*/*/{id} removed"));
        until("it reports the removed job", || {
            notices().lines().any(|it| {
                it.starts_with("sendoff: ")
                    && !it.contains("is held")
                    && !it.contains("local executor")
            })
        });
        desk.json("sendoff --json release kept");
        assert_eq!(waiter.wait().unwrap().code(), Some(2), "{}", notices());
        let last = &desk.json("tail -n 1 out")[0];
        assert_eq!((&last["name"], &last["state"]), (&"kept".into(), &"completed".into()));
    }
}
