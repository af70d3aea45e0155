//! A simple sbatch script, a command's files and a snapshot to run in are the same on every back end.

use std::fs;

use anyhow::Result;
use sendoff::{Handle, Options, Script, State};
use sendoff_integration::{
    Bed, on_every_back_end,
    probe::{assert_says, echo, refusal},
    story::bash,
    until,
};

on_every_back_end!(
    a_script_runs_as_it_was_read,
    an_array_keeps_its_numbers,
    a_named_file_lasts_through_a_requeue,
    streams_that_are_opened_by_name_erase_nothing,
    a_job_runs_in_its_snapshot,
    options_for_commands_are_refused_for_closures,
);

fn script(bed: &Bed, text: &str) -> Result<Script> {
    fs::write(bed.path("job.sh"), text)?;
    Ok(Script::read(bed.path("job.sh"))?)
}

fn a_script_runs_as_it_was_read(bed: &Bed) -> Result<()> {
    let text = "#!/usr/bin/env python3\n#SBATCH -c 3 -J theirs -o out/%x.log --export=ALL,A=1\n\
                import os, sys; print(sys.argv[1:], os.environ['A'], os.environ['SENDOFF_CPUS']); sys.exit('no')";
    let script = script(bed, text)?.args(["a b"]).with(Options::new().cpus(2));
    fs::remove_file(bed.path("job.sh"))?;
    let job = bed.submit_script(&script)?;
    assert_eq!(job.wait()?, State::Failed);
    assert_eq!(fs::read_to_string(bed.path("out/theirs.log"))?, "['a b'] 1 2\nno\n");
    assert_eq!(job.info()?.error_line.as_deref(), Some("no"));
    Ok(())
}

fn an_array_keeps_its_numbers(bed: &Bed) -> Result<()> {
    let text = "#!/bin/sh\n#SBATCH --array=2-8:3 -o %3a.out\necho $SLURM_ARRAY_TASK_ID $SLURM_ARRAY_TASK_MAX";
    for options in [Options::new(), Options::new().workers(1)] {
        let Handle::Array(array) = bed.submit_script(&script(bed, text)?.with(options))? else {
            panic!("it is no array")
        };
        assert_eq!(array.wait()?, State::Completed);
        let files = [2, 5, 8]
            .map(|number| fs::read_to_string(bed.path(&format!("00{number}.out"))).unwrap());
        assert_eq!(files, ["2 8\n", "5 8\n", "8 8\n"]);
        assert_eq!(array.get(1).unwrap().stdout()?, "5 8\n");
    }
    Ok(())
}

fn a_named_file_lasts_through_a_requeue(bed: &Bed) -> Result<()> {
    fs::write(bed.path("out"), "of an earlier job\n")?;
    let line =
        "echo attempt $SENDOFF_ATTEMPT; [ -e working ] || { touch working; exec sleep 1000; }";
    let job = bed.with(Options::new().output("out")).command(bash(line))?;
    until("it works", || bed.path("working").exists());
    job.requeue()?;
    job.result()?;
    assert_eq!(fs::read_to_string(bed.path("out"))?, "attempt 1\nattempt 2\n");
    Ok(())
}

fn streams_that_are_opened_by_name_erase_nothing(bed: &Bed) -> Result<()> {
    let says = |word: &str| format!("echo {word} | tee /dev/stderr >/dev/stdout");
    let around =
        Options::new().setup(says("setup")).rank_prolog(says("prolog")).rank_epilog(says("epilog"));
    let job = bed.with(around.teardown(says("teardown"))).command(bash(&says("task")))?;
    let all = "setup\nprolog\ntask\nepilog\nteardown\n";
    until("all is printed", || job.stderr().unwrap() == all && job.stdout().unwrap() == all);

    let packed = bed
        .with(Options::new().workers(1))
        .map_commands(["a", "b"].map(|word| bash(&says(word))))?;
    packed.wait()?;
    assert_eq!([0, 1].map(|item| packed.get(item).unwrap().stderr().unwrap()), ["a\n", "b\n"]);
    Ok(())
}

fn a_job_runs_in_its_snapshot(bed: &Bed) -> Result<()> {
    let (project, module) = (bed.path("project"), bed.path("project/tool/__main__.py"));
    fs::create_dir_all(project.join("tool"))?;
    fs::write(&module, "print('old')")?;
    let frozen = Options::new().snapshot([&project]).cwd(&project).hold(true);
    let inside = frozen.clone().run_in_snapshot(true);
    let jobs = [
        inside.clone(),
        inside.snapshot([project.join("tool")]),
        frozen.cwd(bed.path("")).env("PYTHONPATH", project.to_str().unwrap()),
    ];
    let jobs = jobs.map(|options| bed.with(options).command(["python3", "-m", "tool"]).unwrap());
    fs::write(&module, "print('new')")?;
    for job in jobs {
        job.release()?;
        job.result()?;
        assert_eq!(job.stdout()?, "old\n");
    }
    Ok(())
}

fn options_for_commands_are_refused_for_closures(bed: &Bed) -> Result<()> {
    assert_says(
        &refusal(bed.with(Options::new().output("out")).submit(echo(1))),
        &["output", "commands"],
    );
    assert_says(
        &refusal(bed.with(Options::new().array("1-3")).command(["true"])),
        &["array", "3 numbers"],
    );
    assert_eq!(bed.jobs().count(), 0);
    Ok(())
}
