//! Faults in docs/faults.md that no other test shows.

use std::fs;

use nix::{
    sys::signal::{Signal, kill},
    unistd::getppid,
};
use sendoff::{Failure, Options, task};
use sendoff_integration::{
    Bed,
    many::{await_notes, note},
    probe::{assert_says, echo, failure_of, refusal},
    slurm,
    submitter::{self, intercept},
    submitter_path, until,
};

use crate::field;

#[test]
fn a_job_learns_its_back_end_from_its_folder() -> anyhow::Result<()> {
    let bed = Bed::new("local");
    let names = ["SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_PROCID", "FLUX_TASK_RANK"];
    let options = names.into_iter().fold(Options::new(), |options, name| options.env(name, "7"));
    let job = bed.with(options).submit(task!(|ctx| Ok((ctx.attempt(), ctx.rank()))))?;
    assert_eq!(job.result()?, (1, 0));
    Ok(())
}

on_slurm! {
    // One real cluster can neither name another nor forget a job that waits.
    fn a_failing_sacct_on_a_named_cluster_fails_no_job() {
        let bed = Bed::new("slurm");
        let asked = |name: &str| fs::read_to_string(bed.path(name)).unwrap_or_default();
        let record = |name: &str| format!(r#"echo "$*" >>'{}'"#, bed.path(name).display());
        intercept(&bed, "sbatch", r#"echo "$(real "$@");far""#);
        intercept(&bed, "squeue", &record("squeue"));
        let down = "echo 'sacct: error: Problem talking to the database: Connection refused' >&2; exit 1";
        let path = intercept(&bed, "sacct", &format!("{}; {down}", record("sacct")));
        let mut command = submitter::command(submitter_path!(), &bed.with(Options::new().hold(true)), "wait");
        let (mut process, job) = submitter::start(&bed, command.env("PATH", path));
        until("it has asked twice", || asked("sacct").lines().count() >= 2);
        for call in asked("squeue").lines().chain(asked("sacct").lines()) {
            assert_says(call, &["--clusters=far"]);
        }
        fs::write(bed.path("gate"), "")?;
        slurm(&["scontrol", "release", &job.scheduler_id()?.unwrap()]);
        assert!(process.wait()?.success());
        assert_eq!(job.result()?, 12);
        Ok(())
    }

    fn a_signal_before_the_handlers_costs_nothing_and_none_is_left_ignored() {
        let bed = Bed::new("slurm");
        let slow = Options::new().setup("test -e began || { touch began; sleep 600; }").teardown("true");
        let job = bed.with(slow).command(["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"])?;
        until("its setup runs", || bed.path("began").exists());
        slurm(&["scontrol", "requeue", &job.scheduler_id()?.unwrap()]);
        job.result()?;
        assert_eq!((field(&job, "RestartCnt")?, job.info()?.attempts), ("1".into(), 1));
        let masks = job.stdout()?;
        let has_term = |line: &str| u64::from_str_radix(&line[8..], 16).unwrap() >> (15 - 1) & 1 == 1;
        assert_eq!(masks.lines().map(has_term).collect::<Vec<_>>(), [false, false], "{masks}");
        Ok(())
    }

    // A real controller cannot be made slow for one rank alone.
    fn a_rank_that_waits_for_the_controller_is_still_the_cause() {
        let bed = Bed::new("slurm");
        // Rank 1 gets its answer a second after its peer, which could wrongly take the blame meanwhile.
        let script = r#"
            if [ "$SLURM_PROCID" = 1 ] && [ -e dying ]; then
                touch asking; until [ -e answered ]; do sleep 0.05; done; sleep 1
            fi
            real "$@" || exit
            if [ "$SLURM_PROCID" = 0 ] && [ -e failing ]; then touch answered; fi"#;
        let path = intercept(&bed, "squeue", &format!("cd {:?}{script}", bed.path("")));
        let ranks = Options::new().tasks_per_node(2).env("PATH", path);
        let job = bed.with(ranks).submit(task!(|ctx| {
            if ctx.rank() == 1 {
                fs::write("dying", "")?;
                std::process::abort();
            }
            until("its peer has died, and waits for the controller", || fs::exists("asking").unwrap());
            fs::write("failing", "")?;
            Err::<(), _>(anyhow::anyhow!("Broken pipe"))
        }))?;
        assert_eq!(failure_of(&job), Failure::Signal { signal: 6 });
        assert!(bed.path("answered").exists(), "rank 0 never came to ask");
        Ok(())
    }

    // While the controller is down, srun cannot stop the other ranks. Pausing srun does that to one job alone.
    fn a_killed_supervisor_is_the_cause_though_its_peers_are_stopped_late() {
        let bed = Bed::new("slurm");
        let script = r#"
            (
                until [ -e "met.$SLURM_JOB_ID" ]; do sleep 0.05; done
                kill -STOP $$; touch "paused.$SLURM_JOB_ID"; sleep 4; kill -CONT $$
            ) &
            PATH=${PATH#*:} exec srun "$@""#;
        let path = intercept(&bed, "srun", &format!("cd {:?}{script}", bed.path("")));
        let mut jobs = Vec::new();
        for (ranks, doomed) in [(2, 0), (2, 1), (3, 2)] {
            let task = task!([doomed], |ctx| {
                let id = std::env::var("SLURM_JOB_ID")?;
                let [began, met, paused, dying] = ["began", "met", "paused", "dying"].map(|it| format!("{it}.{id}"));
                note(&began, ctx.rank());
                await_notes(began, ctx.world_size() as usize);
                note(met, ctx.rank());
                if ctx.rank() == doomed {
                    until("srun is paused", || fs::exists(&paused).unwrap());
                    // It must be silent before its peers fail, and this task does not outlive it.
                    kill(getppid(), Signal::SIGSTOP)?;
                    note(&dying, 0);
                    kill(getppid(), Signal::SIGKILL)?;
                    await_notes("never", 1);
                }
                await_notes(dying, 1);
                Err::<(), _>(std::io::Error::from(std::io::ErrorKind::BrokenPipe).into())
            });
            jobs.push((ranks, doomed, bed.with(Options::new().tasks_per_node(ranks).env("PATH", &path)).submit(task)?));
        }
        for (ranks, doomed, job) in jobs {
            assert_eq!(failure_of(&job), Failure::Signal { signal: 9 }, "rank {doomed} of {ranks}");
        }
        Ok(())
    }

    fn a_library_that_a_node_cannot_load_is_named() {
        let bed = Bed::new("slurm");
        fs::write(bed.path("libgcc_s.so.1"), "")?;
        // For the step alone, since srun must still start.
        let broken = format!("--export=ALL,LD_LIBRARY_PATH={}", bed.path("").display());
        let job = bed.with(Options::new().srun_args([broken])).submit(echo(1))?;
        assert!(matches!(failure_of(&job), Failure::Launch { .. }));
        assert_says(&refusal(job.result()), &["libgcc_s.so.1", &field(&job, "BatchHost")?]);
        Ok(())
    }
}

mod admin {
    use super::*;

    on_slurm! {
        // Slurm moves it, since without accounting 26.05 refuses `scontrol update Partition=`.
        fn a_job_that_is_moved_to_another_partition_is_not_lost() {
            let bed = Bed::new("slurm");
            let slow = Options::new().setup("until [ -e gate ]; do sleep 0.2; done");
            let job = bed.with(slow.partition("low,main").constraint("volta").hold(true)).submit(echo(1))?;
            assert!(field(&job, "Partition")?.contains("low"));
            job.release()?;
            until("it is seen at work", || job.info().unwrap().scheduler_state.as_deref() == Some("RUNNING"));
            assert_eq!(field(&job, "Partition")?, "main");
            fs::write(bed.path("gate"), "")?;
            assert_eq!(job.result()?, 1);
            Ok(())
        }
    }
}
