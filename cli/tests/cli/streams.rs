//! Pipes, terminals and Ctrl-C.

use std::{
    io::{BufRead, BufReader},
    os::unix::process::ExitStatusExt,
    process::Stdio,
};

use expect_test::expect_file;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use sendoff::State;

use crate::{Desk, until};

#[test]
fn a_closed_or_full_output_is_no_panic() {
    let desk = Desk::new();
    desk.json("sendoff run -J loud -a 0 -- seq 200000 >/dev/null");
    for line in
        ["ls", "status loud", "result loud", "wait loud", "logs loud", "events", "completions bash"]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = desk.program("sendoff").args(line.split(' ')).stdout(writer).output().unwrap();
        assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]), "{line}");
    }
    expect_file!["snapshots/pipes.txt"].assert_eq(&desk.transcript(
        r#"
        sendoff logs loud | head -1
        sendoff run -- sh -c "$GATED" | head -1
        sendoff submit -- true >/dev/full
        sendoff status nothing 2>/dev/full
        source <(sendoff completions bash); complete -p sendoff >/dev/null
        "#,
    ));
}

#[test]
fn ctrl_c_leaves_the_job_and_says_how_to_go_on() {
    let desk = Desk::new();
    let line = r#"echo $$; exec sendoff run --folder logs -- sh -c "$GATED""#;
    let mut shell = desk.program("bash");
    let mut run =
        shell.args(["-c", line]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(run.stdout.take().unwrap()).lines().map(Result::unwrap);
    let pid = Pid::from_raw(lines.next().unwrap().parse().unwrap());
    assert_eq!(lines.next().unwrap(), "attempt 1");
    kill(pid, Signal::SIGINT).unwrap();

    let (run, job) =
        (run.wait_with_output().unwrap(), desk.executor().jobs().next().unwrap().unwrap());
    assert_eq!(run.status.signal().or(run.status.code().map(|code| code - 128)), Some(2));
    let said = String::from_utf8(run.stderr).unwrap();
    for verb in ["logs -f", "cancel"] {
        assert!(said.contains(&format!("sendoff --folder logs {verb} {}", job.id())), "{said}");
    }
    desk.write("gate", "");
    assert_eq!(job.wait().unwrap(), State::Completed);
}

/// What a terminal is sent by a line of shell.
fn on_a_terminal(desk: &Desk, line: &str) -> String {
    let mut script = desk.program("script");
    script.args(["--quiet", "--command", &format!("stty rows 24 cols 100; {line}"), "/dev/null"]);
    String::from_utf8(script.env("TERM", "xterm").output().unwrap().stdout).unwrap()
}

#[test]
fn only_a_terminal_gets_colours_and_bars() {
    let desk = Desk::new();
    desk.json(r#"sendoff --json submit -J j -- sh -c "echo 3/8 > \$SENDOFF_PROGRESS; $GATED""#);
    until("it runs", || desk.path("running.1").exists());
    until("a bar is drawn", || {
        on_a_terminal(&desk, "sendoff wait j --timeout 1s").contains("░\x1b[0m 3/8")
    });
    assert!(on_a_terminal(&desk, "sendoff ls").contains("\x1b[36mrunning"));
    for line in ["NO_COLOR=1 sendoff ls", "sendoff wait j --timeout 1s 2>&1 | cat"] {
        let shown = on_a_terminal(&desk, line);
        assert!(shown.contains("running") && !shown.contains('\x1b'), "{shown:?}");
    }
}

#[test]
fn a_users_control_characters_reach_no_terminal() {
    let desk = Desk::new();
    let line = r"sendoff submit --key $'\e[2J\xc2\x9b\n' -- false $'\e]0;x\a' > id";
    let verbs = "for verb in wait status ls events result; do for json in '' --json; do sendoff $verb $(cat id) $json; done; done";
    let shown = desk.transcript(&format!(
        "{line}\n{verbs}\nsendoff status $'\\e[2J'\nsendoff submit -J $'\\e[2J' -- true"
    ));
    assert!(
        shown.contains(r"\u{1b}[2J\u{9b}\n") && shown.contains(r"\u001b[2J\u009b\n"),
        "{shown}"
    );
    assert!(
        !shown.contains(|character: char| character.is_control() && character != '\n'),
        "{shown:?}"
    );
}
