//! The variables that programs written for Slurm or for torch.distributed expect.

use std::{env, path::Path, process::Command};

use sendoff_backend::Settings;
use sendoff_job::{CommandLine, variables};

use crate::{Context, share, snapshot, wire::TaskSetup};

/// What a script for sbatch or qsub expects. Outside Slurm the job's id stands in, which names no job of Slurm's.
pub(super) fn add_batch_variables(command: &mut Command, context: &Context) {
    let (job, TaskSetup { settings, attempt, cpus, is_in_slurm, .. }) =
        (&context.shared.job, &context.shared.setup);
    let submitted_in = job.spec.submitted_in.as_deref().map(Path::new);
    if let Some(dir) = submitted_in.or(job.spec.options.cwd.as_deref()) {
        let copy = snapshot::copy_of(job, dir).filter(|_| settings.run_in_snapshot == Some(true));
        let names = ["SLURM_SUBMIT_DIR", "PBS_O_WORKDIR", "SGE_O_WORKDIR"]
            .into_iter()
            .take(if *is_in_slurm { 1 } else { 3 });
        command.envs(names.map(|name| (name, copy.as_deref().unwrap_or(dir))));
    }
    if *is_in_slurm {
        return;
    }
    // qsub was given a name with a tag, and the scheduler's own ids stay.
    command.envs(settings.name.iter().flat_map(|name| [("PBS_JOBNAME", name), ("JOB_NAME", name)]));
    command.env("RESTARTED", u8::from(context.attempt > 1).to_string());
    let unset = ["PBS_JOBID", "JOB_ID"].into_iter().filter(|name| env::var_os(name).is_none());
    command.envs(unset.map(|name| (name, context.job_id().to_string())));
    let (id, host) = (context.job_id().to_string(), attempt.hosts.first());
    let count = |count: Option<u32>| count.map(|count| count.to_string());
    let tasks = settings.by_name("ntasks").map(String::from).or(count(settings.tasks_per_node));
    let rows = [
        ("JOB_ID JOBID", Some(id)),
        ("JOB_NAME", settings.name.clone()),
        ("JOB_NODELIST NODELIST SUBMIT_HOST", host.cloned()),
        ("JOB_NUM_NODES NNODES", count(Some(1))),
        ("NODEID PROCID LOCALID", count(Some(0))),
        ("NTASKS NPROCS", tasks),
        ("NTASKS_PER_NODE", count(settings.tasks_per_node)),
        ("CPUS_PER_TASK", count(settings.cpus)),
        ("CPUS_ON_NODE JOB_CPUS_PER_NODE", count(Some(cpus.saturating_mul(settings.tasks())))),
        ("MEM_PER_NODE", settings.memory.map(|size| size.as_bytes().div_ceil(1 << 20).to_string())),
        ("RESTART_COUNT", count(Some(context.attempt - 1).filter(|count| *count > 0))),
    ];
    for (names, value) in rows.into_iter().filter_map(|(names, value)| Some((names, value?))) {
        command.envs(names.split(' ').map(|name| (format!("SLURM_{name}"), &value)));
    }
}

/// These describe the whole array, though it may have reached the scheduler in parts.
pub(super) fn add_array_variables(command: &mut Command, line: &CommandLine, context: &Context) {
    let job = &context.shared.job;
    let own = job.number_of(context.index).to_string();
    if job.is_array() {
        command.env(variables::INDEX, &own);
    }
    let Some(numbers) = &job.numbers else { return };
    // Programs requeue themselves as JOB_TASK, which must never name another element.
    if !context.shared.setup.is_in_slurm
        || job.is_packed()
        || env::var("SLURM_ARRAY_TASK_ID").as_ref() != Ok(&own)
    {
        match line.is_script {
            true => command.env("SLURM_ARRAY_JOB_ID", job.spec.id.to_string()),
            false => command.env_remove("SLURM_ARRAY_JOB_ID"),
        };
    }
    let (count, step) = (numbers.len as u64, numbers.step());
    let whole =
        [("COUNT", count), ("MIN", numbers.lowest), ("MAX", numbers.highest), ("STEP", step)];
    command
        .envs(whole.map(|(name, value)| (format!("SLURM_ARRAY_TASK_{name}"), value.to_string())));
    if line.is_script && !context.shared.setup.is_in_slurm {
        let of_sge = [("FIRST", numbers.lowest), ("LAST", numbers.highest), ("STEPSIZE", step)];
        command.envs(of_sge.map(|(name, value)| (format!("SGE_TASK_{name}"), value.to_string())));
        command.envs(["SGE_TASK_ID", "PBS_ARRAY_INDEX", "PBS_ARRAYID"].map(|name| (name, &own)));
    }
    command.env("SLURM_ARRAY_TASK_ID", own);
}

pub fn add_torch_variables(command: &mut Command, context: &Context) {
    let TaskSetup { settings, rank, .. } = &context.shared.setup;
    // Some libraries go distributed as soon as these are set, so a plain job has none.
    let has_ranks = settings.nodes.is_some() || settings.tasks_per_node.is_some();
    if !(has_ranks && settings.tasks() == settings.ranks() || context.world_size() > 1) {
        return;
    }
    // Programs take `LOCAL_RANK` for the number of their device among those that they see.
    let has_own_gpus = sees_only_its_own_gpus(&settings.component_of(rank.rank).1);
    let device = if has_own_gpus { 0 } else { rank.local_rank };
    let numbers = [rank.rank, device, context.world_size(), rank.local_size, rank.node_rank];
    let (host, port) = context.rendezvous();
    let values =
        numbers.map(|number| number.to_string()).into_iter().chain([host, port.to_string()]);
    command.envs(variables::TORCH.into_iter().zip(values));
}

fn sees_only_its_own_gpus(settings: &Settings) -> bool {
    let visible = share::DEVICE_LISTS.into_iter().find_map(|name| env::var(name).ok());
    let counts = visible.map(|list| list.split(',').count() as u32).zip(settings.gpus_per_task);
    counts.is_some_and(|(visible, own)| visible == own)
}
