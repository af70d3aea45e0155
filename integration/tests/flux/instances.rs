//! Finding the instance, being without one, and having two.

use std::{
    fs,
    process::{Child, Command, Stdio},
};

use anyhow::Result;
use sendoff::{Failure, Options, task};
use sendoff_integration::{
    Bed,
    probe::{Probe, assert_says, echo, failure_of},
    submitter::{self, complaint, intercept, output},
    submitter_path, until_some,
};

use crate::flux_id;

/// The hint keeps an instance on loopback.
const START: [&str; 4] = ["flux", "start", "--test-size=1", "-Stbon.interface-hint=lo"];

/// An instance beside the one that the tests run in. It ends with its input.
struct Other {
    process: Child,
    uri: String,
}

impl Other {
    fn start(bed: &Bed) -> Result<Self> {
        let mut flux = Command::new(START[0]);
        flux.args(&START[1..]).args(["sh", "-c", "echo $FLUX_URI >uri; cat"]);
        let process =
            flux.env_remove("FLUX_URI").current_dir(bed.path("")).stdin(Stdio::piped()).spawn()?;
        let read =
            || Some(fs::read_to_string(bed.path("uri")).ok()?.strip_suffix('\n')?.to_owned());
        Ok(Self { process, uri: until_some("the instance is up", read) })
    }

    fn options(&self) -> Options {
        Options::new().env("FLUX_URI", &self.uri)
    }
}

impl Drop for Other {
    fn drop(&mut self) {
        let _ = self.process.wait();
    }
}

#[test]
fn without_flux_the_error_says_so() {
    let bed = Bed::new("local");
    // Inside an instance, `auto` must not fall back either.
    for (choice, uri) in [("flux", ""), ("auto", "local:///absent/local-0")] {
        let mut command = submitter::command(submitter_path!(), &bed, "submit");
        command.envs([("SENDOFF_EXECUTOR", choice), ("FLUX_URI", uri), ("PATH", "/absent")]);
        assert_says(&complaint(&mut command), &["Flux is not installed", "flux is not on PATH"]);
    }
    assert_eq!(bed.jobs().count(), 0);
}

on_flux! {
    fn without_an_instance_the_error_says_so() {
        let bed = Bed::new("flux");
        let uri = format!("local://{}", bed.path("local-0").display());
        let mut command = submitter::command(submitter_path!(), &bed, "submit");
        assert_says(&complaint(command.env("FLUX_URI", &uri)), &["no Flux instance at", &uri]);
        assert_eq!(bed.jobs().count(), 0);
        Ok(())
    }

    fn auto_picks_flux_only_inside_an_instance() {
        let bed = Bed::new("flux");
        let mut command = submitter::command(submitter_path!(), &bed, "name");
        command.env_remove("SENDOFF_EXECUTOR").env("PATH", intercept(&bed, "sbatch", "exit 1"));
        // An sbatch without a configuration would not count.
        command.env("SLURM_CONF", bed.path("slurm.conf"));
        assert_eq!(output(&mut command), "flux");
        assert_eq!(output(command.env_remove("FLUX_URI")), "slurm");
        Ok(())
    }

    fn a_job_is_reached_and_continued_in_its_own_instance() {
        let bed = Bed::new("flux");
        let (other, probe) = (Other::start(&bed)?, Probe::new(&bed, "task"));
        let job = bed.with(other.options().hold(true)).submit(task!([probe = probe.clone()], |ctx| {
            probe.arrive(ctx)?;
            sendoff_integration::until("the gate opens", || probe.is_open());
            Ok(std::env::var("FLUX_URI")?)
        }))?;
        let child = bed.with(Options::new().after(job.id())).submit(echo(1))?;
        // First this process's watcher queues a successor, and then a supervisor does.
        let mut preempt = Command::new("flux");
        output(preempt.args(["job", "raise", "--type=preempt", &flux_id(&job)]).env("FLUX_URI", &other.uri));
        probe.await_attempt(1);
        job.requeue()?;
        probe.await_attempt(2);
        probe.open();
        assert_eq!((job.result()?, child.result()?), (other.uri.clone(), 1));
        Ok(())
    }

    fn a_job_whose_instance_has_ended_is_lost_and_restarts_in_this_one() {
        let bed = Bed::new("flux");
        let other = Other::start(&bed)?;
        let id = bed.with(other.options().hold(true)).submit(echo(1))?.id();
        drop(other);
        let job = bed.attach::<i32>(id)?;
        assert!(matches!(failure_of(&job), Failure::Lost { .. }));
        job.restart()?;
        assert_eq!(job.result()?, 1);
        Ok(())
    }
}

#[test]
#[ignore = "needs Slurm and Flux: run integration/run with flux on PATH"]
fn auto_picks_flux_within_slurm() -> Result<()> {
    let bed = Bed::new("slurm");
    fs::write(bed.path("gate"), "")?;
    let folder = bed.path("inner").display().to_string();
    let inside = START.into_iter().chain([submitter_path!(), "wait", &folder]).collect::<Vec<_>>();
    let options = Options::new().env("SUBMITTER_OPTIONS", "{}");
    let job = bed.with(options.setup("unset FLUX_URI SENDOFF_QUIET")).command(inside)?;
    job.result()?;
    assert_says(&job.stderr()?, &["using the flux executor"]);
    assert!(job.stdout()?.ends_with("\n12\n"));
    Ok(())
}
