//! Which of a command's processes a stop reaches, and what their exits then mean.

use std::{fs, time::Duration};

use anyhow::Result;
use sendoff::{Cause, Failure, Job, Options, Output, Signal, State};
use sendoff_integration::{
    Bed, on_every_back_end,
    probe::{assert_says, failure_of, interruptions},
    story::bash,
    until,
};

on_every_back_end!(
    a_polite_exit_is_no_success,
    a_save_inside_a_handler_is_no_success_either,
    a_command_that_the_signal_never_reached_runs_once,
    a_command_has_its_time_after_sigterm_at_the_limit,
    a_saver_keeps_its_wrapper_its_loader_and_its_pipeline,
    a_chosen_signal_shields_them_from_the_schedulers_sigterm,
    the_shield_is_restored_behind_mamba,
    a_shell_that_undoes_the_shield_is_reported,
    a_saver_outlives_its_wrapper,
    a_trap_runs_though_its_shell_waits_for_a_command,
    workers_are_told_if_their_parent_only_waits,
    a_shielded_command_can_still_end_its_subprocess,
    a_stop_without_a_save_is_reported,
);

/// Saves at the signal that is its argument, and needs its loader, its parent and its output for that.
const SAVER: &str = r#"
import os, pathlib, signal, sys, time
saved, told = pathlib.Path(os.environ["SENDOFF_DIR"], "saved"), []
if saved.exists():
    sys.exit()
signal.signal(getattr(signal, sys.argv[1]), lambda *_: told.append(1))
parent, (ready, is_ready) = os.getppid(), os.pipe()
if not (loader := os.fork()):
    signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
    os.write(is_ready, b".")
    os.closerange(1, 3)
    time.sleep(1000)
os.read(ready, 1)
pathlib.Path("working").touch()
while not told:
    time.sleep(0.02)
time.sleep(1.5)
print("saving")
assert os.waitpid(loader, os.WNOHANG) == (0, 0), "the loader is gone"
assert "orphan" in sys.argv or os.getppid() == parent, "the wrapper is gone"
saved.write_text(str(len(told)))
"#;

fn start(bed: &Bed, options: Options, line: &str) -> Result<Job<Output>> {
    fs::write(bed.path("saver.py"), SAVER)?;
    let job = bed.with(options).command(bash(line))?;
    until("it works", || bed.path("working").exists());
    Ok(job)
}

/// The stop comes from sendoff alone, some seconds after each start.
fn soon_out_of_time() -> Options {
    let lead = Duration::from_secs(if sendoff_lab::is_guest() { 570 } else { 595 });
    Options::new()
        .resumable(true)
        .timeout(Duration::from_secs(600))
        .warning_lead(lead)
        .max_timeouts(50)
}

fn saved(job: &Job<Output>) -> Result<String> {
    job.result()?;
    Ok(fs::read_to_string(job.paths()?.work.join("saved"))?)
}

fn a_polite_exit_is_no_success(bed: &Bed) -> Result<()> {
    let line = "[ -e working ] && exec touch finished; trap 'exit 0' TERM; : >working; while :; do sleep 0.1 & wait; done";
    let job = start(bed, Options::new(), line)?;
    let child = bed.with(Options::new().after(&job)).command(["test", "-e", "finished"])?;
    job.requeue()?;
    child.result()?;
    assert_eq!((interruptions(&job), job.info()?.attempts), (vec![Cause::Requeued], 2));
    Ok(())
}

/// The kernel blocks a signal while its handler runs, which must not pass for immunity.
fn a_save_inside_a_handler_is_no_success_either(bed: &Bed) -> Result<()> {
    let program = "
import ctypes, os, pathlib, time
libc, working = ctypes.CDLL(None), pathlib.Path('working')
handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: (time.sleep(1), os._exit(0)))
libc.signal(15, handler)
if not working.exists():
    working.touch()
    time.sleep(1000)";
    let job = bed.command(["python3", "-c", program])?;
    until("it works", || bed.path("working").exists());
    job.requeue()?;
    job.result()?;
    assert_eq!(job.info()?.attempts, 2);
    Ok(())
}

fn a_command_that_the_signal_never_reached_runs_once(bed: &Bed) -> Result<()> {
    for is_resumable in [false, true] {
        let _ = ["working", "gate"].map(|name| fs::remove_file(bed.path(name)));
        let line = "trap '' TERM; touch working; until [ -e gate ]; do sleep 0.1; done; sleep 1; echo done";
        let job = start(bed, Options::new().resumable(is_resumable), line)?;
        job.requeue()?;
        until("it is being stopped", || !interruptions(&job).is_empty());
        fs::write(bed.path("gate"), "")?;
        job.result()?;
        assert_eq!(job.stdout()?, "done\n");
    }
    Ok(())
}

fn a_command_has_its_time_after_sigterm_at_the_limit(bed: &Bed) -> Result<()> {
    let line =
        "trap 'sleep 3; echo cleaned; exec sleep 1000' TERM; touch working; setsid sleep 1000";
    let limit = Duration::from_secs(if sendoff_lab::is_guest() { 30 } else { 5 });
    let job = start(bed, Options::new().timeout(limit), line)?;
    assert_eq!((failure_of(&job), job.stdout()?), (Failure::TimedOut, "cleaned\n".into()));
    Ok(())
}

fn a_saver_keeps_its_wrapper_its_loader_and_its_pipeline(bed: &Bed) -> Result<()> {
    let line = "trap 'ls $SENDOFF_DIR >>left' EXIT
        python3 saver.py SIGTERM 2>&1 | tee -a log; echo $SENDOFF_ATTEMPT >>went-on";
    let job = start(bed, soon_out_of_time().launcher(["timeout", "1000"]), line)?;
    assert_eq!(saved(&job)?, "1");
    let read = |name| fs::read_to_string(bed.path(name)).unwrap();
    assert_eq!(
        (read("log"), read("went-on")),
        ("saving\n".into(), format!("{}\n", job.info()?.attempts))
    );
    assert!(read("left").ends_with("saved\nsaved\n"), "{}", read("left"));
    Ok(())
}

fn a_chosen_signal_shields_them_from_the_schedulers_sigterm(bed: &Bed) -> Result<()> {
    let options = Options::new().resumable(true).stop_signal(Signal::USR1);
    let job = start(bed, options, "bash -c 'python3 saver.py SIGUSR1; :' | cat; :")?;
    job.requeue()?;
    assert_eq!((saved(&job)?, job.stdout()?), ("1".into(), "saving\n".into()));
    assert_eq!(job.info()?.warning, None);
    Ok(())
}

/// Like micromamba, the stand-in resets the action and the mask, and has bash run a file.
fn the_shield_is_restored_behind_mamba(bed: &Bed) -> Result<()> {
    let mamba = "open('/proc/self/comm', 'w').write('micromamba'); from signal import *; import subprocess; \
                 reset = lambda: (signal(SIGTERM, SIG_DFL), pthread_sigmask(SIG_SETMASK, [])); \
                 subprocess.run(['bash', 'activate'], preexec_fn=reset)";
    fs::write(bed.path("activate"), "python3 saver.py SIGUSR1 | cat; echo $OWN")?;
    fs::write(bed.path("own"), "OWN=read")?;
    let options = Options::new().resumable(true).stop_signal(Signal::USR1).env("BASH_ENV", "own");
    let job = start(bed, options, &format!("python3 -c \"{mamba}\""))?;
    job.requeue()?;
    assert_eq!(saved(&job)?, "1");
    assert!(job.stdout()?.ends_with("read\n"));
    Ok(())
}

fn a_shell_that_undoes_the_shield_is_reported(bed: &Bed) -> Result<()> {
    let options = Options::new().resumable(true).stop_signal(Signal::USR1);
    let job = start(bed, options, "dash -c 'python3 saver.py SIGUSR1; :'")?;
    until("it is reported", || job.info().unwrap().warning.is_some());
    // A running job's log reaches another host late.
    until("the log has it", || job.stderr().unwrap().contains("use bash"));
    assert_says(&job.stderr()?, &["dash"]);
    Ok(())
}

fn a_saver_outlives_its_wrapper(bed: &Bed) -> Result<()> {
    let options = Options::new().resumable(true).stop_signal(Signal::USR1);
    let job = start(bed, options, "trap exit USR1; setsid python3 saver.py SIGUSR1 orphan & wait")?;
    job.requeue()?;
    assert_eq!(saved(&job)?, "1");
    Ok(())
}

fn a_trap_runs_though_its_shell_waits_for_a_command(bed: &Bed) -> Result<()> {
    let line = "[ -e $SENDOFF_DIR/saved ] && exit
        sleep 1000 & trap 'kill -0 $! && printf 1 >$SENDOFF_DIR/saved; exit' TERM; touch working; sleep 1000";
    assert_eq!(saved(&start(bed, soon_out_of_time(), line)?)?, "1");
    Ok(())
}

fn workers_are_told_if_their_parent_only_waits(bed: &Bed) -> Result<()> {
    let parent = "import signal, subprocess; signal.signal(signal.SIGTERM, lambda *_: None); \
                  subprocess.run(['python3', 'saver.py', 'SIGTERM'])";
    let job = start(bed, soon_out_of_time(), &format!("exec python3 -c \"{parent}\""))?;
    assert_eq!(saved(&job)?, "1");
    Ok(())
}

fn a_shielded_command_can_still_end_its_subprocess(bed: &Bed) -> Result<()> {
    let program = "
import os, signal, time
ready, is_ready = os.pipe()
if not (worker := os.fork()):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.write(is_ready, b'.')
    time.sleep(1000)
os.read(ready, 1)
os.kill(worker, signal.SIGTERM)
os.wait()";
    let options = Options::new().resumable(true).stop_signal(Signal::USR1);
    let job = bed.with(options).command(["python3", "-c", program])?;
    job.result()?;
    assert_says(&job.stderr()?, &["was sent SIGTERM", "is killed"]);
    Ok(())
}

fn a_stop_without_a_save_is_reported(bed: &Bed) -> Result<()> {
    // The first attempt dies at once, the second is killed, and the third saves.
    let line = "case $SENDOFF_ATTEMPT in 2) trap : TERM ;; 3) trap 'touch $SENDOFF_DIR/saved; exit' TERM ;; 4) exit ;; esac
        touch working at-$SENDOFF_ATTEMPT; while :; do sleep 0.1; done";
    let job = start(bed, Options::new().resumable(true), line)?;
    for attempt in [1, 2] {
        job.requeue()?;
        until("it works again", || bed.path(&format!("at-{}", attempt + 1)).exists());
        let said = [&format!("attempt {attempt} was stopped and saved nothing"), "catch SIGTERM"];
        assert_says(&job.info()?.warning.unwrap_or_default(), &said);
        until("the log has it", || job.stderr().unwrap().matches(said[0]).count() == 1);
    }
    job.requeue()?;
    assert_eq!((job.wait()?, job.info()?.warning), (State::Completed, None));
    Ok(())
}
