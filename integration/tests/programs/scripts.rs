//! What a script or a command gets from Slurm, beyond what the differential test can compare.

use std::fs;

use sendoff::{Handle, Options, Signal, State};
use sendoff_integration::{
    Bed,
    probe::{assert_says, refusal},
    slurm,
    story::bash,
    until,
};

use crate::script;

on_slurm! {
    fn a_command_may_call_srun() {
        let bed = Bed::new("slurm");
        let job = bed.command(bash("srun echo inner"))?;
        job.result()?;
        assert_eq!(job.stdout()?, "inner\n");
        Ok(())
    }

    fn an_item_keeps_its_number_in_a_restart_and_past_the_sites_limit() {
        let bed = Bed::new("slurm");
        let line = r#"job=${SLURM_ARRAY_JOB_ID:+$(squeue -h -j ${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID -o %A)}
            echo $SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_TASK_COUNT ${job/$SLURM_JOB_ID/own}
            (( SENDOFF_INDEX != 7 || SENDOFF_ATTEMPT > 1 ))"#;
        let numbered = |numbers: &str| {
            bed.with(Options::new().array(numbers).setup("echo set up")).map_commands([bash(line), bash(line)])
        };
        let (small, large) = (numbered("9,7")?, numbered("4000001,4000002")?);
        assert_eq!((small.wait()?, large.wait()?), (State::Failed, State::Completed));
        small.restart_failed(Options::new())?;
        assert_eq!(small.wait()?, State::Completed);
        assert_eq!(small.get(1).unwrap().stdout()?, "set up\n7 of 2 own\n".repeat(2));
        assert!(small.get(0).unwrap().scheduler_id()?.unwrap().ends_with("_9"));
        assert_eq!(large.get(1).unwrap().stdout()?, "set up\n4000002 of 2\n");
        Ok(())
    }

    fn every_option_of_this_sbatch_is_known() {
        let help = slurm(&["sbatch", "--help"]);
        let rows = help.lines().filter_map(|line| line.get(6..)?.strip_prefix("--"));
        let names = rows.filter_map(|row| row.split(['=', '[', ' ']).next());
        let (known, unknown): (Vec<_>, Vec<_>) =
            names.partition(|name| sendoff::__private::spellings::all().any(|it| it.long.starts_with(name)));
        assert!(known.len() > 70 && unknown.is_empty(), "{unknown:?} of {}", known.len());
        Ok(())
    }

    fn what_slurm_refuses_has_its_line() {
        let bed = Bed::new("slurm");
        for directive in ["--no-such-thing=1", "--partition=nowhere"] {
            let script = script(&bed, &format!("-t 1\n#SBATCH {directive}"), "true")?;
            assert_says(&refusal(bed.submit_script(&script)), &["job.sh, line 3"]);
        }
        Ok(())
    }

    fn a_raw_option_that_could_have_no_effect_is_refused() {
        let (bed, new) = (Bed::new("slurm"), Options::new);
        for (options, said) in [(new().srun_args(["-o", "x"]), "--output"), (new().sbatch("input", "x"), "input")] {
            assert_says(&refusal(bed.with(options).command(["true"])), &[said]);
        }
        Ok(())
    }

    fn a_signal_reaches_a_script_and_its_step_once_each() {
        let bed = Bed::new("slurm");
        let body = r#"trap 'echo batch >>seen' USR1
            srun bash -c 'trap "echo step >>seen; exit" USR1; : >working; while :; do sleep 0.1 & wait; done' &
            until wait; do :; done"#;
        let job = bed.submit_script(&script(&bed, "", body)?.with(Options::new().teardown("true")))?;
        until("it works", || bed.path("working").exists());
        job.signal(Signal::USR1)?;
        job.wait()?;
        let mut seen = Vec::from_iter(fs::read_to_string(bed.path("seen"))?.lines().map(String::from));
        seen.sort();
        assert_eq!(seen, ["batch", "step"]);
        Ok(())
    }

    fn squeue_shows_what_a_job_without_a_name_runs() {
        let bed = Bed::new("slurm");
        let held = bed.with(Options::new().hold(true));
        let name = |job: Handle| {
            let info = job.info().unwrap();
            slurm(&["squeue", "-h", "-j", &info.scheduler_id.unwrap(), "-o", "%j"])
        };
        let job = held.command(["python3", "-u", "src/train.py"])?;
        assert_eq!((name((&job).into()), job.info()?.name), ("train.py".into(), None));
        assert_eq!(name((&held.with_key("fit-3").command(["true"])?).into()), "fit-3");
        assert_eq!(name(held.submit_script(&script(&bed, "", "true")?)?), "job.sh");
        Ok(())
    }

    fn slots_have_gpus_of_their_own() {
        let bed = Bed::new("slurm");
        let line = "touch at-$SENDOFF_SLOT; until [ -e at-0 -a -e at-1 ]; do sleep 0.1; done
            echo $CUDA_VISIBLE_DEVICES >gpus-$SENDOFF_SLOT";
        let options = Options::new().workers(1).slots(2).gpus_per_slot(2);
        assert_eq!(bed.with(options).map_commands([bash(line), bash(line)])?.wait()?, State::Completed);
        let seen = [0, 1].map(|slot| fs::read_to_string(bed.path(&format!("gpus-{slot}"))).unwrap());
        assert_eq!(seen, ["0,1\n", "2,3\n"]);
        Ok(())
    }
}
