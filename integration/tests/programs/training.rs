//! The recipes of docs/pytorch.md, through a preemption, a requeue and a time limit.
//!
//! `with_pytorch` runs them as they are. The others run a stand-in that answers signals in the same way.

use std::{fs, path::Path, time::Duration};

use anyhow::Result;
use sendoff::{Cause, Job, Options, Output, Signal, State};
use sendoff_integration::{
    Bed, Nodes,
    probe::interruptions,
    setting,
    story::{bash, reach},
    until,
};

const HOUR: Duration = Duration::from_secs(3600);

struct Form {
    /// The command, up to its count of steps.
    line: String,
    nodes: usize,
    /// True if the line is an sbatch script's.
    is_script: bool,
    /// How long an attempt works before it is stopped for its time limit.
    time: Duration,
}

/// The numbers that follow `word` at the start of a line.
fn numbers(log: &str, word: &str) -> Vec<u64> {
    let number = |line: &str| line.strip_prefix(word)?.split_whitespace().next()?.parse().ok();
    log.lines().filter_map(number).collect()
}

fn last_step(job: &Job<Output>) -> u64 {
    numbers(&job.stdout().unwrap(), "step ").pop().unwrap_or(0)
}

/// Waits until an attempt after the present one has done some steps, and gives its number.
fn await_work(job: &Job<Output>, after: u32) -> u32 {
    let attempts = || job.info().inspect(|info| assert!(!info.state.is_finished(), "{info:?}"));
    until("it starts", || attempts().unwrap().attempts > after);
    let before = last_step(job);
    until("it works", || attempts().is_ok() && last_step(job) != before);
    job.info().unwrap().attempts
}

/// Stops the job and holds it, and lets it go on with another time limit.
fn requeue_with(job: &Job<Output>, limit: Duration, meanwhile: impl FnOnce()) -> Result<()> {
    job.requeue_held()?;
    reach(job, State::Held);
    until("it has left its node", || {
        job.info().unwrap().scheduler_state.as_deref() != Some("COMPLETING")
    });
    job.update(Options::new().timeout(limit))?;
    meanwhile();
    Ok(job.release()?)
}

fn resumes_at_the_right_step(bed: &Bed, form: &Form) -> Result<Job<Output>> {
    let nodes = Nodes::take(form.nodes);
    let (short, steps) = (Duration::from_secs(600), bed.path("steps"));
    let mut options = nodes.low().nodelist(nodes.0.join(",")).env("OMP_NUM_THREADS", "1");
    options =
        options.resumable(true).stop_signal(Signal::USR1).max_timeouts(100).merge_stderr(true);
    options = options.timeout(HOUR).warning_lead(short - form.time);
    options =
        (form.nodes > 1).then_some(form.nodes as u32).into_iter().fold(options, Options::nodes);
    fs::write(&steps, "1000000000")?;
    let line = format!("exec {} --steps $(cat steps)", form.line);
    let job = match form.is_script {
        true => {
            let job = bed.submit_script(&crate::script(bed, "", &line)?.with(options))?;
            bed.attach(job.id())?
        }
        false => bed.with(options).command(bash(&line))?,
    };

    let attempt = await_work(&job, 0);
    crate::preempt(bed, &nodes)?;
    let attempt = await_work(&job, attempt);
    requeue_with(&job, short, || {})?;
    let attempt = await_work(&job, attempt);
    await_work(&job, attempt);
    requeue_with(&job, HOUR, || fs::write(&steps, (last_step(&job) + 5).to_string()).unwrap())?;
    job.result()?;

    let causes = interruptions(&job);
    assert_eq!(causes[..3], [Cause::Preempted, Cause::Requeued, Cause::TimeLimit]);
    assert_eq!(last_step(&job).to_string(), fs::read_to_string(steps)?);
    assert_eq!(job.info()?.warning, None);
    Ok(job)
}

/// Each step ran once.
fn loses_no_step(bed: &Bed, form: &Form) -> Result<Job<Output>> {
    let job = resumes_at_the_right_step(bed, form)?;
    let steps = numbers(&job.stdout()?, "step ");
    assert_eq!(steps.iter().zip(1..).find(|(step, due)| *step != due), None);
    Ok(job)
}

/// Lightning trains on after its save, until the job is ended. Each attempt begins at that save.
fn resumes_as_lightning(bed: &Bed, form: &Form) -> Result<()> {
    let job = resumes_at_the_right_step(bed, form)?;
    let (mut told_in, mut last, mut resumed) = (0, 0, 0);
    for line in job.stdout()?.lines() {
        for step in numbers(line, "step ") {
            if step != last + 1 {
                // The save may come before or after the update of the step that it breaks into.
                assert!([told_in, told_in + 1].contains(&step), "step {step}; told in {told_in}");
                resumed += 1;
            }
            last = step;
        }
        told_in = if line.contains("Handling auto-requeue signal") { last } else { told_in };
    }
    assert!(resumed >= 3, "it resumed {resumed} times");
    Ok(())
}

fn stand_in(bed: &Bed, line: &str, nodes: usize) -> Result<Form> {
    for name in ["train.py", "torchrun"] {
        fs::write(bed.path(name), include_str!("stand_in.py"))?;
    }
    Ok(Form {
        line: line.into(),
        nodes,
        is_script: line.starts_with("srun"),
        time: Duration::from_secs(6),
    })
}

on_slurm! {
    fn a_loop_with_loaders() {
        let bed = Bed::new("slurm");
        loses_no_step(&bed, &stand_in(&bed, "python3 train.py", 1)?).map(drop)
    }

    fn two_nodes() {
        let bed = Bed::new("slurm");
        loses_no_step(&bed, &stand_in(&bed, "python3 train.py", 2)?).map(drop)
    }

    fn torchrun() {
        let bed = Bed::new("slurm");
        loses_no_step(&bed, &stand_in(&bed, "python3 torchrun train.py", 1)?).map(drop)
    }

    fn a_step_of_a_script() {
        let bed = Bed::new("slurm");
        loses_no_step(&bed, &stand_in(&bed, "srun -n 1 python3 torchrun train.py", 1)?).map(drop)
    }

    fn lightning() {
        let bed = Bed::new("slurm");
        resumes_as_lightning(&bed, &stand_in(&bed, "python3 train.py --lightning", 1)?)
    }
}

/// `SENDOFF_IT_PYTORCH` names a conda environment with PyTorch, Lightning, uv, conda and micromamba.
mod with_pytorch {
    use super::*;

    fn real(bed: &Bed, line: &str, nodes: usize) -> Result<Form> {
        fs::write(bed.path("train.py"), include_str!("../../../examples/pytorch/train.py"))?;
        fs::write(bed.path("lit.py"), include_str!("../../../examples/pytorch/with_lightning.py"))?;
        let prefix = setting("PYTORCH").expect("SENDOFF_IT_PYTORCH names an environment");
        let bin = Path::new(&prefix).join("bin");
        let (start, is_script) =
            (format!("env HOME=$PWD PATH={}:$PATH", bin.display()), line.starts_with("srun"));
        let line = format!("{start} {}", line.replace("PREFIX", &prefix));
        Ok(Form { line, nodes, is_script, time: Duration::from_secs(45) })
    }

    /// It also has the weights of a run that nothing has stopped.
    fn trains_the_same_model(line: &str, nodes: usize) -> Result<()> {
        let bed = Bed::new("slurm");
        let form = real(&bed, line, nodes)?;
        let job = loses_no_step(&bed, &form)?;
        let options = Options::new().env("OMP_NUM_THREADS", "1");
        let options = (nodes > 1).then_some(nodes as u32).into_iter().fold(options, Options::nodes);
        let line = format!("{} --steps {}", form.line, last_step(&job));
        let unbroken = bed.with(options).command(bash(&line))?.result()?;
        assert!(unbroken.value.is_some());
        assert_eq!(job.result()?.value, unbroken.value);
        Ok(())
    }

    on_slurm! {
        fn a_loop_with_loaders() {
            trains_the_same_model("python train.py", 1)
        }

        fn two_nodes() {
            trains_the_same_model("python train.py", 2)
        }

        fn torchrun() {
            trains_the_same_model("torchrun --standalone --nproc-per-node 2 train.py", 1)
        }

        fn lightning() {
            let bed = Bed::new("slurm");
            resumes_as_lightning(&bed, &real(&bed, "python lit.py", 1)?)
        }

        fn a_step_of_a_script() {
            trains_the_same_model("srun torchrun --standalone --nproc-per-node 2 train.py", 1)
        }

        fn lightning_in_a_script() {
            let bed = Bed::new("slurm");
            resumes_as_lightning(&bed, &real(&bed, "srun python lit.py", 1)?)
        }

        fn behind_uv() {
            trains_the_same_model("uv run --no-project --offline -p PREFIX/bin/python python train.py", 1)
        }

        fn behind_conda() {
            trains_the_same_model("conda run --no-capture-output -p PREFIX python train.py", 1)
        }

        fn behind_micromamba() {
            trains_the_same_model("micromamba run -p PREFIX python train.py", 1)
        }
    }
}
