//! What is particular to `inline`, `local` and `auto`.

use std::{
    fs,
    hint::black_box,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
};

use anyhow::Result;
use sendoff::{Failure, Memory, Options, State, task};
use sendoff_integration::{
    Bed,
    probe::{Probe, assert_says, echo, failure_of, refusal},
    submitter::{self, complaint, intercept, output},
    submitter_path, until,
};

#[test]
fn inline_runs_in_the_callers_thread() -> Result<()> {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    let bed = Bed::new("inline");
    let job = bed.submit(task!(|ctx| {
        CALLS.fetch_add(1, SeqCst);
        if ctx.restore::<u8>()?.is_none() {
            ctx.save(&1_u8)?;
            return Err(ctx.stop());
        }
        Ok(format!("{:?}", std::thread::current().id()))
    }))?;
    assert_eq!((CALLS.load(SeqCst), job.state()?), (2, State::Completed));
    assert_eq!(job.result()?, format!("{:?}", std::thread::current().id()));
    job.restart()?;
    assert_eq!(CALLS.load(SeqCst), 4);
    Ok(())
}

#[test]
fn inline_fails_as_the_others_do() -> Result<()> {
    let bed = Bed::new("inline");
    let panicked = failure_of(&bed.submit::<()>(task!(|_| panic!("inline")))?);
    assert!(matches!(panicked, Failure::Panic { message, .. } if message == "inline"));
    let command =
        bed.with(Options::new().env("A", "a")).command(["sh", "-c", "echo $A; exit 4"])?;
    assert_eq!(
        (failure_of(&command), command.stdout()?),
        (Failure::Exit { code: 4 }, "a\n".into())
    );
    assert_says(&refusal(bed.with(Options::new().nodes(2)).submit(echo(1))), &["one rank"]);
    Ok(())
}

#[test]
fn local_jobs_of_all_submitters_share_the_cpus() -> Result<()> {
    let bed = Bed::new("local");
    let small = bed.with(Options::new().env("SENDOFF_LOCAL_CPUS", "3").cpus(2));
    let probe = Probe::new(&bed, "first");
    let first = small.submit(probe.plain())?;
    probe.await_attempt(1);
    let second =
        bed.attach::<u32>(output(&mut submitter::command(submitter_path!(), &small, "submit")))?;
    until("the queue has it", || second.info().unwrap().scheduler_state.is_some());
    assert_eq!(second.info()?.scheduler_state.as_deref(), Some("PENDING"));
    let greedy = small.with(Options::new().cpus(99)).submit(echo(1))?;

    fs::write(bed.path("gate"), "")?;
    probe.open();
    assert_eq!((first.result()?, second.result()?, greedy.result()?), (1, 12, 1));
    assert!(first.info()?.ended <= second.info()?.started);
    assert!(second.info()?.ended <= greedy.info()?.started);
    Ok(())
}

#[test]
fn local_enforces_memory() -> Result<()> {
    let bed = Bed::new("local");
    let job = bed.with(Options::new().memory(Memory::mib(30))).submit(task!(|_| {
        let hoard = black_box(vec![1_u8; 100 << 20]);
        until("it is killed", || false);
        Ok(hoard.len())
    }))?;
    assert_eq!(failure_of(&job), Failure::OutOfMemory);
    Ok(())
}

#[test]
fn auto_picks_and_says_which() -> Result<()> {
    let bed = Bed::new("local");
    let auto = |choice: &str, path: &str| {
        let mut command = submitter::command(submitter_path!(), &bed, "name");
        let output = command.env("SENDOFF_EXECUTOR", choice).env("PATH", path).output().unwrap();
        String::from_utf8([output.stderr, output.stdout].concat()).unwrap()
    };
    intercept(&bed, "scontrol", "echo n1");
    let with_slurm = intercept(&bed, "sbatch", "exit 1");
    assert_says(&auto("", "/absent"), &["using the local executor", "no scheduler", "\nlocal\n"]);
    assert_says(&auto("", &with_slurm), &["using the slurm executor", "\nslurm\n"]);
    assert_eq!(auto("inline", &with_slurm), "inline\n", "what the user has chosen is no news");
    bed.command(["true"])?;
    assert_eq!(auto("", "/absent"), "local\n", "nor is the back end of the latest job");
    assert_says(&auto("lsf", &with_slurm), &["SENDOFF_EXECUTOR", "\"lsf\"", "slurm, "]);
    Ok(())
}

#[test]
fn auto_never_falls_back_from_a_failing_scheduler() {
    let bed = Bed::new("local");
    let down = "echo 'error: Unable to contact slurm controller (connect failure)' >&2; exit 1";
    intercept(&bed, "squeue", down);
    intercept(&bed, "scontrol", down);
    let mut command = submitter::command(submitter_path!(), &bed, "submit");
    command.env_remove("SENDOFF_EXECUTOR").env("PATH", intercept(&bed, "sbatch", down));
    assert_says(
        &complaint(&mut command),
        &["Unable to contact slurm controller", "SENDOFF_EXECUTOR=local"],
    );
    assert_eq!(bed.jobs().count(), 0);
}

#[test]
fn a_missing_configuration_file_is_named_at_once() {
    let bed = Bed::new("local");
    let mut command = submitter::command(submitter_path!(), &bed, "submit");
    intercept(&bed, "squeue", "exit 1");
    intercept(&bed, "scontrol", "exit 1");
    command.env_remove("SENDOFF_EXECUTOR").env("PATH", intercept(&bed, "sbatch", "exit 1"));
    command.env("SLURM_CONF", bed.path("absent.conf"));
    assert_says(&complaint(&mut command), &["absent.conf", "SENDOFF_EXECUTOR=local"]);
    assert_eq!(bed.jobs().count(), 0);
}

#[test]
#[ignore = "needs Slurm: run integration/run"]
fn auto_runs_locally_where_slurm_is_installed_and_has_no_configuration() {
    let bed = Bed::new("local");
    let mut command = submitter::command(submitter_path!(), &bed, "name");
    command.env_remove("SENDOFF_EXECUTOR").env_remove("SLURM_CONF");
    let output = command.output().unwrap();
    let said = String::from_utf8([output.stderr, output.stdout].concat()).unwrap();
    match std::path::Path::new("/etc/slurm/slurm.conf").exists()
        || sendoff_integration::setting("CLUSTER").is_none()
    {
        true => assert_says(&said, &["\nslurm\n"]),
        false => assert_says(&said, &["no cluster configured", "\nlocal\n"]),
    }
}

#[test]
fn a_program_that_dies_before_init_fails_to_launch_with_its_words() -> Result<()> {
    let bed = Bed::new("local");
    let strict = bed.with(Options::new().env("SUBMITTER_REFUSES", "1").env("RUST_BACKTRACE", "1"));
    let job =
        bed.attach::<u32>(output(&mut submitter::command(submitter_path!(), &strict, "submit")))?;
    let Failure::Launch { message } = failure_of(&job) else { panic!("{:?}", job.info()) };
    assert_says(&message, &["usage: submitter", "unexpected argument", "sendoff::init()"]);
    Ok(())
}

#[test]
fn a_back_end_that_is_not_installed_says_so() {
    let bed = Bed::new("local");
    let mut command = submitter::command(submitter_path!(), &bed, "submit");
    command.env("SENDOFF_EXECUTOR", "slurm").env("PATH", "/absent");
    assert_says(&complaint(&mut command), &["Slurm is not installed", "sbatch", "local executor"]);
}

#[test]
fn an_executor_needs_init() {
    let bed = Bed::new("local");
    let mut command = submitter::command(submitter_path!(), &bed, "forget-init");
    assert_says(&complaint(&mut command), &["sendoff::init() was not called"]);
}
