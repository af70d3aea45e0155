//! Commands that requeue their own job, and scripts whose steps are stopped behind their backs.

use std::fs;

use anyhow::Result;
use sendoff::{Cause, Failure, Handle, Job, Options, Output, Script, Signal, State, Value};
use sendoff_integration::{
    Bed, Nodes,
    probe::{failure_of, interruptions},
    slurm,
    story::{bash, story},
    until,
};

use crate::{preempt, script};

/// It loops, since Slurm may signal a child before its shell, which would then end without its trap.
const WORK: &str = ": >working; while :; do sleep 0.1 & wait; done";
const SECOND_TIME: &str = "[ $SENDOFF_ATTEMPT -gt 1 ] && exec touch finished";

fn submit(bed: &Bed, script: Script) -> Result<Job<Value>> {
    let Handle::Job(job) = bed.submit_script(&script)? else { panic!("it is an array") };
    Ok(job)
}

fn await_work(bed: &Bed) {
    until("it works", || bed.path("working").exists());
}

#[track_caller]
fn assert_ran_again<R>(bed: &Bed, job: &Job<R>, cause: Cause) {
    assert_eq!(job.wait().unwrap(), State::Completed);
    assert_eq!(interruptions(job), [cause]);
    let story = story(&job.events().unwrap());
    assert_eq!(story, "queue start interrupt finish:pending requeue start finish:completed");
    assert!(bed.path("finished").exists());
}

fn assert_stays_cancelled(bed: &Bed, job: &Job<Output>) -> Result<()> {
    await_work(bed);
    let id = job.scheduler_id()?.unwrap();
    slurm(&["scancel", &id]);
    assert_eq!(job.wait()?, State::Cancelled);
    until("it has requeued itself", || bed.path("requeued").exists());
    until("Slurm is done with it", || slurm(&["squeue", "-h", "-j", &id]).is_empty());
    assert!(job.info()?.attempts == 1 && !bed.path("finished").exists());
    Ok(())
}

on_slurm! {
    fn a_command_that_requeues_itself_and_exits_has_not_finished() {
        let bed = Bed::new("slurm");
        let job = bed.command(bash(&format!("{SECOND_TIME}; scontrol requeue $SLURM_JOB_ID")))?;
        assert_ran_again(&bed, &job, Cause::Requeued);
        Ok(())
    }

    fn an_element_requeues_itself_by_its_number() {
        let bed = Bed::new("slurm");
        let body = "echo $SLURM_ARRAY_TASK_ID >>seen
            [[ $SLURM_ARRAY_TASK_ID$SENDOFF_ATTEMPT != 51 ]] || scontrol requeue ${SLURM_ARRAY_JOB_ID}_5";
        assert_eq!(bed.submit_script(&script(&bed, "--array=2,5", body)?)?.wait()?, State::Completed);
        let mut seen = Vec::from_iter(fs::read_to_string(bed.path("seen"))?.lines().map(String::from));
        seen.sort();
        assert_eq!(seen, ["2", "5", "5"]);
        Ok(())
    }

    fn a_trap_that_requeues_does_not_undo_a_cancel() {
        let bed = Bed::new("slurm");
        let trap = "trap 'scontrol requeue $SLURM_JOB_ID; touch requeued; exit' TERM";
        assert_stays_cancelled(&bed, &bed.command(bash(&format!("{SECOND_TIME}; {trap}; {WORK}")))?)
    }

    fn a_save_that_requeues_does_not_undo_a_cancel() {
        let bed = Bed::new("slurm");
        let trap = "trap 'scontrol requeue $SLURM_JOB_ID; touch requeued; exit' USR1";
        let saver = bed.with(Options::new().resumable(true).stop_signal(Signal::USR1));
        assert_stays_cancelled(&bed, &saver.command(bash(&format!("{SECOND_TIME}; {trap}; {WORK}")))?)
    }

    fn a_command_that_exits_politely_when_preempted_starts_over() {
        let (bed, node) = (Bed::new("slurm"), Nodes::take(1));
        let job = bed.with(node.low()).command(bash(&format!("{SECOND_TIME}; trap exit TERM; {WORK}")))?;
        await_work(&bed);
        preempt(&bed, &node)?;
        assert_ran_again(&bed, &job, Cause::Preempted);
        Ok(())
    }

    fn a_script_whose_step_exits_politely_in_the_grace_time_starts_over() {
        let (bed, node) = (Bed::new("slurm"), Nodes::take(1));
        let body = format!("{SECOND_TIME}\nsrun bash -c 'trap \"exit 0\" TERM; {WORK}' 2>/dev/null; true");
        let job = submit(&bed, script(&bed, "", &body)?.with(node.low()))?;
        await_work(&bed);
        preempt(&bed, &node)?;
        assert_ran_again(&bed, &job, Cause::Preempted);
        Ok(())
    }

    fn a_resumable_script_does_not_run_on_past_a_step_that_was_preempted() {
        let (bed, node) = (Bed::new("slurm"), Nodes::take(1));
        let step = format!("trap \"echo told >>seen; sleep 3; exit\" TERM; {WORK}");
        let body = format!("{SECOND_TIME}\nsrun bash -c '{step}'\necho 1 >$SENDOFF_RESULT");
        let job = submit(&bed, script(&bed, "", &body)?.with(node.low().resumable(true)))?;
        await_work(&bed);
        preempt(&bed, &node)?;
        assert_ran_again(&bed, &job, Cause::Preempted);
        assert_eq!(fs::read_to_string(bed.path("seen"))?, "told\n");
        Ok(())
    }

    fn a_cancelled_script_ends_only_when_its_step_has_saved() {
        let bed = Bed::new("slurm");
        let step = format!("trap \"sleep 2; touch $SENDOFF_DIR/saved; exit\" TERM; {WORK}");
        let job = submit(&bed, script(&bed, "", &format!("srun bash -c '{step}'"))?.with(Options::new().resumable(true)))?;
        await_work(&bed);
        job.cancel()?;
        assert_eq!((job.wait()?, job.info()?.warning), (State::Cancelled, None));
        assert!(job.paths()?.work.join("saved").exists());
        Ok(())
    }

    fn a_resumable_script_that_exits_at_slurms_own_warning_goes_on() {
        let bed = Bed::new("slurm");
        let body = format!("{SECOND_TIME}\ntrap 'exit 0' USR1; {WORK}");
        let job = submit(&bed, script(&bed, "-t 5 --signal=B:USR1@260", &body)?.with(Options::new().resumable(true)))?;
        assert_ran_again(&bed, &job, Cause::TimeLimit);
        Ok(())
    }

    fn a_script_without_steps_that_finishes_in_the_grace_time_runs_once() {
        let (bed, node) = (Bed::new("slurm"), Nodes::take(1));
        let body = "touch working
            until squeue -h -j $SLURM_JOB_ID -O PreemptTime | grep -q '[1-9]'; do sleep 0.1; done";
        let job = submit(&bed, script(&bed, "", body)?.with(node.low()))?;
        await_work(&bed);
        preempt(&bed, &node)?;
        assert_eq!((job.wait()?, job.info()?.attempts), (State::Completed, 1));
        Ok(())
    }

    fn a_script_that_forbids_a_requeue_does_not_start_over() {
        let (bed, node) = (Bed::new("slurm"), Nodes::take(1));
        let job = submit(&bed, script(&bed, "--no-requeue", WORK)?.with(node.low()))?;
        await_work(&bed);
        preempt(&bed, &node)?;
        assert_eq!((failure_of(&job), job.info()?.attempts), (Failure::Preempted, 1));
        Ok(())
    }

    fn a_resumable_scripts_step_is_told_before_the_limit() {
        let bed = Bed::new("slurm");
        let step = format!("trap \"sleep 1; touch $SENDOFF_DIR/saved; exit\" TERM; {WORK}");
        let body = format!("[ -e $SENDOFF_DIR/saved ] && exec touch finished\nsrun bash -c '{step}'\ntouch went-on");
        let lead = Options::new().resumable(true).warning_lead(std::time::Duration::from_secs(585));
        let job = submit(&bed, script(&bed, "-t 10", &body)?.with(lead))?;
        assert_eq!((job.wait()?, interruptions(&job)[0]), (State::Completed, Cause::TimeLimit));
        assert!(bed.path("finished").exists() && !bed.path("went-on").exists());
        Ok(())
    }

    fn a_step_that_exits_politely_at_slurms_own_warning_has_timed_out() {
        let bed = Bed::new("slurm");
        let body = format!("srun bash -c 'trap \"exit 0\" TERM; {WORK}'");
        let job = submit(&bed, script(&bed, "-t 5 --signal=TERM@260", &body)?)?;
        assert_eq!((failure_of(&job), job.info()?.attempts), (Failure::TimedOut, 1));
        Ok(())
    }
}
