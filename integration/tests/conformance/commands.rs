//! A program as a job.

use std::{ffi::OsStr, fs, os::unix::ffi::OsStrExt, time::Duration};

use anyhow::Result;
use sendoff::{Command, Failure, Job, Options, Output, Signal, State};
use sendoff_integration::{
    Bed, on_every_back_end,
    probe::{assert_says, failure_of, refusal},
    until,
};
use serde_json::json;

on_every_back_end!(
    words_arrive_as_they_are,
    a_command_reports_a_value,
    a_command_fails_with_its_code,
    a_resumable_command_resumes_whatever_its_code,
    a_command_chooses_its_stop_signal,
    a_chosen_stop_signal_comes_though_the_scheduler_sends_another,
    a_result_file_is_final_while_being_stopped,
    a_polite_exit_after_a_cancel_is_no_success,
    what_a_command_leaves_behind_is_killed,
);

fn shell(bed: &Bed, options: Options, script: &str) -> Result<Job<Output>> {
    Ok(bed.with(options).command(["sh", "-c", script])?)
}

/// Runs `on_signal` when it is sent `signal`. Once it has saved, its next attempt prints that.
fn saver(signal: &str, on_signal: &str) -> String {
    format!(
        r#"cat "$SENDOFF_DIR/saved" 2>/dev/null && exit
        trap 'echo "attempt $SENDOFF_ATTEMPT" >"$SENDOFF_DIR/saved"; {on_signal}' {signal}
        touch working
        while :; do sleep 0.1; done"#
    )
}

fn words_arrive_as_they_are(bed: &Bed) -> Result<()> {
    let words = ["", "a b", "$(touch run)", "'\"\\", "*", "two\nlines", "%j", "--sendoff", "é"];
    let command = Command::new("printf").arg("<%s>").args(words).arg(OsStr::from_bytes(b"\xff"));
    let job = bed.command(command)?;
    assert_eq!(job.result()?.code, 0);
    let expected = [format!("<{}><", words.join("><")).as_bytes(), b"\xff>"].concat();
    assert_eq!(fs::read(job.paths()?.stdout)?, expected);
    Ok(())
}

fn a_command_reports_a_value(bed: &Bed) -> Result<()> {
    let script = r#"cat; echo "[\"$SENDOFF_JOB_ID\", $SENDOFF_ATTEMPT, $OWN]" >"$SENDOFF_RESULT""#;
    let job = bed.command(Command::from(["sh", "-c", script]).env("OWN", "5"))?;
    let garbled = shell(bed, Options::new(), r#"echo '{' >"$SENDOFF_RESULT""#)?;
    assert_eq!(job.result()?.value, Some(json!([job.id(), 1, 5])));
    assert_says(&refusal(garbled.result()), &["SENDOFF_RESULT", "JSON"]);
    Ok(())
}

fn a_command_fails_with_its_code(bed: &Bed) -> Result<()> {
    let exited = shell(bed, Options::new(), "echo the reason >&2; exit 42")?;
    let crashed = shell(bed, Options::new(), "kill -SEGV $$")?;
    let absent = bed.command(["no-such-program"])?;
    assert_eq!(failure_of(&exited), Failure::Exit { code: 42 });
    assert!(refusal(exited.result()).ends_with("the reason"));
    assert_eq!(failure_of(&crashed), Failure::Signal { signal: 11 });
    assert!(matches!(failure_of(&absent), Failure::Launch { .. }));
    assert_says(&refusal(absent.result()), &["no-such-program", "No such file"]);
    Ok(())
}

fn a_resumable_command_resumes_whatever_its_code(bed: &Bed) -> Result<()> {
    let job = shell(bed, Options::new().resumable(true), &saver("TERM", "exit 0"))?;
    until("it works", || bed.path("working").exists());
    job.requeue()?;
    job.result()?;
    assert_eq!((job.stdout()?.trim(), job.info()?.attempts), ("attempt 1", 2));
    Ok(())
}

fn a_chosen_stop_signal_comes_though_the_scheduler_sends_another(bed: &Bed) -> Result<()> {
    let script = r#"cat "$SENDOFF_DIR/saved" 2>/dev/null && exit
        trap 'echo resumed >"$SENDOFF_DIR/saved"; exit' USR1
        [ "$SENDOFF_ATTEMPT" = 1 ] && echo up && while :; do sleep 0.1; done"#;
    let job = shell(bed, Options::new().resumable(true).stop_signal(Signal::USR1), script)?;
    until("it is up", || job.stdout().unwrap() == "up\n");
    job.requeue()?;
    job.result()?;
    assert_eq!(job.stdout()?, "up\nresumed\n");
    Ok(())
}

fn a_command_chooses_its_stop_signal(bed: &Bed) -> Result<()> {
    let options = Options::new().resumable(true).stop_signal(Signal::USR1);
    // In a guest the command may take many seconds to set its trap.
    let lead = Duration::from_secs(if sendoff_lab::is_guest() { 25 } else { 46 });
    let options = options.timeout(Duration::from_secs(50)).warning_lead(lead);
    let job = shell(bed, options, &saver("USR1", "exit 9"))?;
    job.result()?;
    assert_says(&job.stdout()?, &["attempt "]);
    Ok(())
}

fn a_result_file_is_final_while_being_stopped(bed: &Bed) -> Result<()> {
    let script = saver("TERM", r#"echo 5 >"$SENDOFF_RESULT"; exit 3"#);
    let job = shell(bed, Options::new().resumable(true), &script)?;
    until("it works", || bed.path("working").exists());
    job.requeue()?;
    let output = job.result()?;
    assert_eq!((output.code, output.value, job.info()?.attempts), (3, Some(json!(5)), 1));
    Ok(())
}

fn a_polite_exit_after_a_cancel_is_no_success(bed: &Bed) -> Result<()> {
    let job = shell(bed, Options::new(), &saver("TERM", "exit 0"))?;
    until("it works", || bed.path("working").exists());
    job.cancel()?;
    assert_eq!(job.wait()?, State::Cancelled);
    Ok(())
}

fn what_a_command_leaves_behind_is_killed(bed: &Bed) -> Result<()> {
    shell(bed, Options::new(), "exec 9>lock; flock 9; setsid sleep 600 &")?.result()?;
    let lock =
        std::process::Command::new("flock").arg("-n").arg(bed.path("lock")).arg("true").status();
    assert!(lock?.success(), "it lives");
    Ok(())
}
