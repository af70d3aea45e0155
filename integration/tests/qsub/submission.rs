//! What reaches the scheduler, and what it shows.

use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use anyhow::Result;
use sendoff::{Failure, Handle, Memory, Options, Script, Severity, State};
use sendoff_integration::{
    Bed,
    probe::{assert_says, failure_of, refusal},
    submitter, submitter_path,
};

use crate::say;

on_qsub!(
    the_listing_has_the_request_and_no_variable,
    what_cannot_be_had_is_refused_or_fails,
    a_script_is_read_by_its_own_directives,
    a_script_has_its_threads_and_torques_index on pbs,
    a_script_has_its_soft_limit_and_runs_again_after_99 on gridengine,
    auto_picks_it_beside_slurms_wrapper,
    doctor_suggests_the_sites_names on gridengine,
);

fn the_listing_has_the_request_and_no_variable(bed: &Bed) -> Result<()> {
    let secret = format!("hunter2,'\"\n{}", "x".repeat(100_000));
    let asked =
        Options::new().cpus(2).gpus(1).memory(Memory::gib(1)).timeout(Duration::from_secs(90));
    let options = asked.name("1 odd/name").account("paid").env("SECRET", &secret).hold(true);
    let job = bed.with(options).command(["sh", "-c", r#"printf %s "$SECRET""#])?;
    job.update(Options::new().timeout(Duration::from_secs(120)))?;
    let (id, is_pbs) = (job.scheduler_id()?.unwrap(), bed.name() == "pbs");
    let shown = say(&["qstat", if is_pbs { "-fw" } else { "-j" }, &id]);
    assert!(!shown.contains("hunter2") && !shown.contains("SENDOFF_IT"), "{shown}");
    assert_says(&shown, &["j1_odd_name", "paid"]);
    assert_says(
        &shown,
        if is_pbs {
            &["ncpus=2:mem=1024mb:ngpus=1", "00:02:00"]
        } else {
            &["h_rt=120", "gpu=0.5", "mem_free=512M"]
        },
    );
    job.release()?;
    job.result()?;
    assert!(job.stdout()? == secret, "the value has changed");
    Ok(())
}

fn what_cannot_be_had_is_refused_or_fails(bed: &Bed) -> Result<()> {
    let limit = if bed.name() == "pbs" { "walltime=8" } else { "h_rt=8" };
    for (options, word) in [
        (Options::new().qos("high"), "qos"),
        (Options::new().sbatch("nice", "1"), "sbatch"),
        (Options::new().qsub_args(["-V"]), "-V"),
        (Options::new().partition("nowhere"), "queue nowhere"),
        (Options::new().qsub_args(["-hold_jid", "prepare"]), "after_any"),
        (Options::new().qsub_args(["-W", "depend=afterok:7"]), "after_any"),
        (Options::new().qsub_args(["-l", limit]).timeout(Duration::from_secs(60)), "conflicts"),
    ] {
        assert_says(&refusal(bed.with(options).command(["true"])), &[word]);
    }
    match bed.with(Options::new().gpus(99)).command(["true"]) {
        Ok(job) => assert!(
            matches!(failure_of(&job), Failure::Launch { message } if message.contains("Can Never Run"))
        ),
        refused => assert_says(&refusal(refused), &["no suitable queues"]),
    }
    // Grid Engine gives these codes a meaning of its own.
    for code in [99, 100] {
        let job = bed.command(["sh", "-c", &format!("exit {code}")])?;
        assert_eq!((failure_of(&job), job.info()?.attempts), (Failure::Exit { code }, 1));
    }
    Ok(())
}

fn a_script_is_read_by_its_own_directives(bed: &Bed) -> Result<()> {
    let dir = bed.path("").display().to_string();
    let pbs = format!(
        "#PBS -N theirs -l select=1:ncpus=2,walltime=0:05:00\n#PBS -J 3-5:2 -j oe -o {dir}/out.^array_index^\n\
         echo $PBS_JOBNAME $PBS_ARRAY_INDEX $NCPUS $1; echo errors >&2"
    );
    let gridengine = format!(
        "#!/bin/sh\n#$ -N theirs -pe smp 2 -l h_rt=300\n#$ -t 3-5:2 -j y -o {dir}/out.$TASK_ID\n\
         echo $JOB_NAME $SGE_TASK_ID $NSLOTS $1; echo errors >&2"
    );
    let (own, other) = if bed.name() == "pbs" { (pbs, gridengine) } else { (gridengine, pbs) };
    let submit = |text| {
        fs::write(bed.path("job.sh"), text).unwrap();
        bed.submit_script(&Script::read(bed.path("job.sh"))?.args(["word"]))
    };
    assert_says(&refusal(submit(other)), &["job.sh has #"]);
    let Handle::Array(array) = submit(own)? else { panic!("it is no array") };
    assert_eq!(array.wait()?, State::Completed);
    assert_eq!(fs::read_to_string(bed.path("out.5"))?, "theirs 5 2 word\nerrors\n");
    Ok(())
}

/// What a script prints to the file `out`.
fn output_of(bed: &Bed, directives: &str, body: &str) -> Result<String> {
    let (script, out) = (bed.path("job.sh"), bed.path("out"));
    fs::write(&script, format!("#!/bin/bash\n{directives} -o {}\n{body}", out.display()))?;
    assert_eq!(bed.submit_script(&Script::read(script)?)?.wait()?, State::Completed);
    Ok(fs::read_to_string(out)?)
}

fn a_script_has_its_threads_and_torques_index(bed: &Bed) -> Result<()> {
    let directives = "#PBS -l select=1:ncpus=8:mpiprocs=4:ompthreads=2 -t 3 -j oe";
    assert_eq!(output_of(bed, directives, "echo $OMP_NUM_THREADS $PBS_ARRAYID")?, "2 3\n");
    Ok(())
}

fn a_script_has_its_soft_limit_and_runs_again_after_99(bed: &Bed) -> Result<()> {
    let body = r#"trap 'exit 99' USR1
        echo "$RESTARTED ${SGE_STDOUT_PATH##*/}"
        while ((RESTARTED == 0)); do sleep 0.1 & wait; done 2>/dev/null"#;
    assert_eq!(output_of(bed, "#$ -l s_rt=8,h_rt=200 -j y", body)?, "0 out\n1 out\n");
    Ok(())
}

fn auto_picks_it_beside_slurms_wrapper(bed: &Bed) -> Result<()> {
    let slurm = bed.path("slurm");
    fs::create_dir(&slurm)?;
    // These stand for Slurm's commands on a machine that has no Slurm cluster.
    for name in ["sbatch", "scontrol", "qsub", "qstat"] {
        fs::write(slurm.join(name), "#!/bin/sh\necho 'error: DNS SRV lookup failed' >&2; exit 1")?;
        fs::set_permissions(slurm.join(name), fs::Permissions::from_mode(0o755))?;
    }
    let run = |action: &str, conf: Option<&str>| {
        let mut command = submitter::command(submitter_path!(), bed, action);
        command.env("PATH", format!("{}:{}", slurm.display(), std::env::var("PATH").unwrap()));
        command.env_remove("SENDOFF_EXECUTOR").env_remove("SLURM_CONF");
        submitter::output(command.envs(conf.map(|conf| ("SLURM_CONF", conf))))
    };
    assert_eq!([run("name", Some("slurm.conf")), run("name", None)], ["slurm", bed.name()]);
    fs::write(bed.path("gate"), "")?;
    assert!(run("wait", None).ends_with("\n12"));
    Ok(())
}

fn doctor_suggests_the_sites_names(bed: &Bed) -> Result<()> {
    let findings = sendoff::Executor::gridengine(bed.folder())?.doctor(None);
    assert!(findings.iter().all(|it| it.severity < Severity::Problem), "{findings:?}");
    let advice = String::from_iter(findings.into_iter().filter_map(|it| it.advice));
    let names = [
        r#"parallel_environment = "smp""#,
        r#"multi_node_environment = "spread""#,
        r#"gpu_resource = "gpu""#,
    ];
    assert_says(
        &advice,
        &[&names[..], &[r#"memory_resource = "mem_free""#, "while something waits"]].concat(),
    );

    let wrong = Options::new().multi_node_environment("mpi").gpu_resource("none");
    let options = wrong.parallel_environment("sm*").memory_resource("mf");
    let findings = sendoff::Executor::gridengine(bed.folder())?.with(options).doctor(None);
    let problems = findings.into_iter().filter(|it| it.severity == Severity::Problem);
    assert_eq!(
        Vec::from_iter(problems.filter_map(|it| it.advice)),
        names[1..].iter().map(|name| format!("put {name} into your profile")).collect::<Vec<_>>()
    );
    Ok(())
}
