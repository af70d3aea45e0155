//! The progress bars that jobs draw in their logs.

use std::{fs, process::Command};

use serde_json::{Value, json};

use crate::{Desk, until};

const DRAWS: &str =
    r"printf '\r1/3\r2/3'; until [ -e gate ]; do sleep 0.05; done; printf '\r3/3\n'";

/// Runs a follower, lets the job end once all of `awaited` has shown, and gives its whole output.
fn follow(desk: &Desk, mut follower: Command, awaited: &[&str]) -> String {
    let output = fs::File::create(desk.path("output")).unwrap();
    let mut follower = follower.env("DRAWS", DRAWS).stdout(output).spawn().unwrap();
    let read = || String::from_utf8_lossy(&fs::read(desk.path("output")).unwrap()).into_owned();
    until("the bars show", || awaited.iter().all(|text| read().contains(text)));
    desk.write("gate", "");
    assert!(follower.wait().unwrap().success());
    read()
}

fn piped(flags: &str, awaited: &[&str]) -> String {
    let desk = Desk::new();
    let mut run = desk.program("bash");
    run.args(["-c", &format!(r#"SENDOFF_QUIET=1 sendoff run {flags} -- sh -c "$DRAWS""#)]);
    follow(&desk, run, awaited)
}

#[test]
fn a_pipe_gets_a_bars_latest_state_after_its_label() {
    for (flags, label) in [("--array 0-1", "[1] "), ("--tasks-per-node 2", "[rank 1] ")] {
        let shown = piped(flags, &[&format!("{label}2/3\n")]);
        let lines: Vec<_> = shown.split('\n').filter_map(|line| line.strip_prefix(label)).collect();
        assert_eq!(lines, ["2/3", "3/3"], "{shown:?}");
    }
}

#[test]
fn a_single_jobs_log_stays_as_it_is() {
    assert_eq!(piped("", &["2/3"]), "\r1/3\r2/3\r3/3\n");
}

#[test]
fn json_marks_a_bar_and_keeps_the_whole_line() {
    let shown = piped("--json --array 0", &["2/3"]);
    let lines: Vec<Value> = shown.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let job = format!("{}_0", lines[2]["id"].as_str().unwrap());
    let expected = [
        json!({"job": job, "rank": 0, "stream": "stdout", "line": "2/3", "unfinished": true}),
        json!({"job": job, "rank": 0, "stream": "stdout", "line": "\r1/3\r2/3\r3/3"}),
    ];
    assert_eq!(lines[..2], expected);
}

#[test]
fn a_terminal_gets_live_lines_under_the_arrays_bar() {
    let desk = Desk::new();
    let line =
        r#"stty rows 24 cols 100; sendoff logs -f $(sendoff submit -a 0-1 -- sh -c "$DRAWS")"#;
    let mut script = desk.program("script");
    script.args(["--quiet", "--command", line, "/dev/null"]).env("TERM", "xterm");
    let shown = follow(&desk, script, &["[0] 2/3", "[1] 2/3", " 0/2"]);
    assert!(shown.contains("[1] 3/3\r\n") && !shown.contains("2/3\r\n"), "{shown:?}");
}
