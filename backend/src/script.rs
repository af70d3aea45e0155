//! The part of a bash job script that all back ends share.

#[cfg(test)]
mod properties;

use std::{path::Path, process::Command};

use sendoff_store::{Stream, unit::log_name};

use crate::Launch;

/// Starts bash without depending on the job's `PATH`, where that can be done.
#[allow(clippy::disallowed_methods, reason = "bash is not in the folder")]
pub fn bash() -> Command {
    Command::new(if Path::new("/bin/bash").exists() { "/bin/bash" } else { "bash" })
}

/// One shell word that stands for `text`. No word can hold a zero byte, so those are dropped.
pub(crate) fn quote(text: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_=/.,:+@".contains(c);
    // shlex quotes every `=`, which an option has no need of.
    if text.starts_with("--") && text.chars().all(plain) {
        return text.to_owned();
    }
    shlex::try_quote(&text.replace('\0', "")).map(Into::into).unwrap_or_default()
}

/// The shell line that starts the launch's program, with the words `before` its role.
pub(crate) fn start(launch: &Launch, before: &[&str]) -> String {
    let role: Vec<_> =
        before.iter().copied().chain(launch.role.iter().map(String::as_str)).collect();
    launch.program.argv(&role).iter().map(|word| quote(word)).collect::<Vec<_>>().join(" ")
}

/// What a shell that stays as the job's parent does with a signal that is sent to it alone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BatchSignals {
    PassedOn,
    /// The scheduler signals the processes below the shell itself.
    Dropped,
}

const USER_SIGNALS: &str = "HUP INT QUIT USR1 USR2 ALRM XCPU";

/// These lines print through pipes, since opening `/dev/stderr` would empty a log that it stood for.
/// The copying processes are no children of the shell, or a line's `wait` would never end.
const LOGS: &str = r#"sendoff_copy() {
  { trap '' "${sendoff_signals[@]}" TERM; cat >>"$1"; echo >&"$sendoff_copied"; } <&0 &
}
sendoff_open_logs() {
  exec {sendoff_stdout}>&1 {sendoff_stderr}>&2 {sendoff_copied}<> <(:)
  exec > >(sendoff_copy "$sendoff_out")
  if [[ $sendoff_err == "$sendoff_out" ]]; then exec 2>&1; else exec 2> >(sendoff_copy "$sendoff_err"); fi
}
sendoff_close_logs() {
  exec >&"$sendoff_stdout" 2>&"$sendoff_stderr" {sendoff_stdout}>&- {sendoff_stderr}>&-
  # A process that a line has left running holds its pipe open.
  read -rt 1 -u "$sendoff_copied" _ || :
  [[ $sendoff_err == "$sendoff_out" ]] || read -rt 1 -u "$sendoff_copied" _ || :
  exec {sendoff_copied}>&-
}
"#;

/// A shell has one EXIT trap, so that of a setup line is kept and run by ours.
const OWN_TRAPS: &str = r#"sendoff_shell=$BASHPID
trap() {
  builtin trap "$@" || return
  ((BASHPID == sendoff_shell)) || return 0
  eval "set -- $(builtin trap -p EXIT)"
  [[ ${3-} == sendoff_finish ]] || sendoff_trap=${3-}
  builtin trap sendoff_finish EXIT
}
"#;

/// The script below its header: setup, `start` and teardown.
///
/// `slot` is a shell expression for the slot, and `start` is one simple command, already quoted.
/// With teardown lines or traps the shell stays as the parent of `start`. It never passes SIGTERM
/// on, because srun answers that by killing its tasks at once.
pub(crate) fn body(launch: &Launch, slot: &str, start: &str, signals: BatchSignals) -> String {
    let setup = launch.settings.setup.as_deref().unwrap_or_default();
    let teardown = launch.settings.teardown.as_deref().unwrap_or_default();
    if setup.is_empty() && teardown.is_empty() {
        return format!("exec {start}\n");
    }

    let locate = launch.locate.trim_end();
    let [output, errors] =
        [Stream::Stdout, launch.settings.error_stream()].map(|stream| log_name(stream, 0));
    let mut script = format!(
        r#"sendoff_slot={slot}
{locate}
sendoff_out=$sendoff_dir/{output} sendoff_err=$sendoff_dir/{errors} sendoff_line= sendoff_trap=
(umask go-w && mkdir -p -- "$sendoff_dir" && : >>"$sendoff_out" 2>>"$sendoff_err") || exit

sendoff_signals=({USER_SIGNALS})
{LOGS}{finish}trap sendoff_finish EXIT
# A signal that was ignored from the start is listed too, and is no trap of a setup line.
sendoff_inherited=$(trap -p {USER_SIGNALS} TERM)
sendoff_start() {{
  exec {start}
}}

"#,
        finish = finish(teardown)
    );
    if !setup.is_empty() {
        // `eval` keeps a line's comment or syntax error from reaching the lines around it.
        script += &format!("# Setup\ntrap 'exit 143' TERM\n{OWN_TRAPS}sendoff_open_logs\n");
        for (number, line) in (1..).zip(setup) {
            script += &format!("sendoff_line={number}; eval {} || exit\n", quote(line));
        }
        script += "sendoff_line=\nsendoff_close_logs\nunset -f trap\n\n";
    }
    // A handler and not `trap ''`, which the job would inherit.
    script += &format!(
        r#"[[ $(trap -p TERM) == *"'exit 143'"* ]] && trap - TERM
sendoff_traps=$(trap -p {USER_SIGNALS} TERM)
[[ $sendoff_traps != "$sendoff_inherited" ]] || sendoff_traps=
"#
    );
    if teardown.is_empty() {
        script += "[[ $sendoff_trap$sendoff_traps ]] || sendoff_start\n";
    }
    script += &format!(
        r#"# Outlive a signal to the whole job, to run the teardown and the traps.
for sendoff_signal in {USER_SIGNALS} TERM; do
  [[ $(trap -p "$sendoff_signal") ]] || trap : "$sendoff_signal"
done
"#
    );
    if signals == BatchSignals::Dropped {
        return script + "(sendoff_start)\n";
    }
    format!(
        r#"{script}# A setup line's own traps wait for the job, as they would wait for srun.
if [[ $sendoff_traps ]]; then (sendoff_start); exit; fi
set +e
sendoff_job= sendoff_early=
# A signal can come before the job's id is known, and is then kept for it.
sendoff_pass() {{
  if [[ $sendoff_job ]]; then kill "-$1" "$sendoff_job" 2>/dev/null; else sendoff_early+="sendoff_pass $1;"; fi
}}
for sendoff_signal in {USER_SIGNALS} URG; do trap "sendoff_pass $sendoff_signal" "$sendoff_signal"; done
sendoff_start <&0 &
sendoff_job=$!
eval "$sendoff_early"
while kill -0 "$sendoff_job" 2>/dev/null; do wait "$sendoff_job"; done
wait "$sendoff_job"
"#
    )
}

/// The function that the shell runs last.
fn finish(teardown: &[String]) -> String {
    let line = |(number, line): (u32, &String)| {
        format!("      eval {} || echo 'sendoff: teardown line {number} failed' >&2\n", quote(line))
    };
    let lines: String = (1..).zip(teardown).map(line).collect();
    format!(
        r#"sendoff_finish() {{
  sendoff_code=$?
  set +eu
  unset -f trap
  if [[ $sendoff_line ]]; then
    sendoff_close_logs
    echo "sendoff: setup line $sendoff_line ended the job with code $sendoff_code" |
      tee -a -- "$sendoff_err" >&2
    ((sendoff_code)) || sendoff_code=1
  fi
  if {has_teardown} || [[ $sendoff_trap ]]; then
    trap : TERM
    sendoff_open_logs
    # These are subshells, so that they cannot change the exit code.
    (
      trap : TERM
{lines}    )
    (trap : TERM; (exit "$sendoff_code"); eval "$sendoff_trap")
    sendoff_close_logs
  fi
  exit "$sendoff_code"
}}
"#,
        has_teardown = !teardown.is_empty()
    )
}

/// The number of the first line of a user's script that calls one of these programs.
pub(crate) fn line_that_calls(script: &[u8], programs: &[&str]) -> Option<usize> {
    let is_program = |word: &&str| !matches!(*word, "time" | "exec" | "do" | "then");
    let calls_one = |line: &str| {
        let commands = line.split('#').next().unwrap_or_default().split([';', '&', '|', '(']);
        commands
            .filter_map(|command| command.split_whitespace().find(is_program))
            .any(|program| programs.contains(&program))
    };
    String::from_utf8_lossy(script).lines().position(calls_one).map(|at| at + 1)
}

#[cfg(test)]
pub(crate) mod tests {
    use std::{fs, path::Path, process::Command};

    use super::*;
    use crate::{Program, Settings};

    pub(crate) fn launch(dir: &Path, settings: Settings) -> Launch {
        Launch {
            settings,
            script: dir.join("job.sh"),
            log_dir: dir.to_owned(),
            slots: None,
            numbers: None,
            default_name: None,
            first_unit: sendoff_store::id::generate(),
            program: Program { path: dir.join("program"), args: vec![], env: vec![] },
            role: vec!["supervisor".into()],
            locate: format!("sendoff_dir={}/$sendoff_slot", quote(&dir.to_string_lossy())),
            env: vec![],
            env_file: dir.join("env"),
            cwd: dir.to_owned(),
            after: vec![],
            follows: None,
        }
    }

    /// The exit code, the script's own stderr, `stdout.log` and `stderr.log`.
    fn run(setup: &[&str], start: &str, teardown: &[&str]) -> (i32, String, String, String) {
        // A daemon may hand its jobs an ignored signal, which must change nothing.
        let [plain, ignoring] =
            [":", "trap '' HUP"].map(|first| run_after(first, setup, start, teardown));
        assert_eq!(plain, ignoring);
        plain
    }

    fn run_after(
        first: &str,
        setup: &[&str],
        start: &str,
        teardown: &[&str],
    ) -> (i32, String, String, String) {
        let dir = tempfile::Builder::new().prefix("it's $a dir").tempdir().unwrap();
        let lines = |lines: &[&str]| Some(lines.iter().map(|line| line.to_string()).collect());
        let settings =
            Settings { setup: lines(setup), teardown: lines(teardown), ..Settings::default() };
        let script = body(&launch(dir.path(), settings), "7", start, BatchSignals::PassedOn);
        let script = format!("{first}\n{script}");
        let output = Command::new("bash").arg("-c").arg(script).output().unwrap();
        let log = |name| fs::read_to_string(dir.path().join("7").join(name)).unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        (output.status.code().unwrap(), stderr, log("stdout.log"), log("stderr.log"))
    }

    #[test]
    fn setup_shapes_the_job_and_teardown_keeps_its_code() {
        let setup = ["set -eu", "declare -x CODE=7 # a comment", "echo \"it's\"; echo two >&2"];
        let (code, own, out, err) =
            run(&setup, "sh -c 'exit $CODE'", &["false", "echo $CODE", "exit 0"]);
        assert_eq!((code, &*own, &*out), (7, "", "it's\n7\n"));
        assert_eq!(err, "two\nsendoff: teardown line 1 failed\n");
    }

    #[test]
    fn a_failed_setup_line_is_named_and_nothing_starts() {
        for line in ["false", "exit 0", "echo 'open", "set -u; echo $sendoff_unset"] {
            let (code, own, out, err) =
                run(&["true", line, "echo no"], "sh -c 'exit 0'", &["echo down"]);
            assert_ne!(code, 0, "{line}");
            assert!(own.contains("setup line 2"), "{line}: {own}");
            assert_eq!((&*out, err.matches("setup line 2").count()), ("down\n", 1), "{line}");
        }
    }

    #[test]
    fn a_setup_lines_traps_run_and_so_does_the_teardown() {
        let setup = ["trap 'echo first' EXIT", "trap 'echo left with $?; exit 9' EXIT"];
        let (code, _, out, _) = run(&setup, "sh -c 'exit 5'", &["echo down"]);
        assert_eq!((code, &*out), (5, "down\nleft with 5\n"));
        assert_eq!(run(&setup[..1], "true", &[]).2, "first\n");
        assert_eq!(run(&[setup[0], "trap - EXIT"], "true", &["echo down"]).2, "down\n");
        assert_eq!(run(&["trap 'echo up' EXIT; exit"], "true", &["echo down"]).2, "down\nup\n");
        assert_eq!(run(&["(trap 'echo own' EXIT)"], "true", &["echo down"]).2, "own\ndown\n");
        let signalled = run(&["trap 'echo >&2 heard' USR1"], "sh -c 'kill -USR1 $PPID'", &[]);
        assert_eq!((signalled.0, &*signalled.1), (0, "heard\n"));
    }

    #[test]
    fn a_signal_for_the_batch_process_reaches_the_job_behind_the_shell() {
        let start = "sh -c 'trap \"exit 4\" USR1; kill -USR1 $PPID; while :; do sleep 0.01; done'";
        assert_eq!(run(&[], start, &["true"]).0, 4);
    }

    #[test]
    fn lines_that_open_their_streams_by_name_erase_nothing() {
        let lines = ["echo a >/dev/stdout; echo b >/dev/stderr; sleep 0 & wait"];
        let (_, _, out, err) = run(&[lines[0], lines[0]], "true", &lines);
        assert_eq!((&*out, &*err), ("a\na\na\n", "b\nb\nb\n"));
    }

    #[test]
    fn teardown_follows_sigterm() {
        let (code, _, out, _) = run(&[], "sh -c 'kill $PPID; sleep 0.1; exit 5'", &["echo down"]);
        assert_eq!((code, &*out), (5, "down\n"));
    }
}
