//! A command's words and variables, as its process gets them.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

use sendoff_backend::{Settings, Signal};
use sendoff_job::{CommandLine, environment, variables};
use sendoff_store::{Result, err, files};

use super::{shield, step};
use crate::{Context, share, snapshot, wire::TaskSetup};

/// These start several processes, and set or need counts of threads of their own.
const DIVIDE_THE_CPUS: [&str; 4] = ["torchrun", "torch.distributed.run", "mpirun", "mpiexec"];

/// `is_inline` is true where this process is the user's own, and so lacks the job's environment.
pub(super) fn describe(
    line: &CommandLine,
    context: &Context,
    (dir, result_file): (&Path, &Path),
    is_inline: bool,
) -> Result<Command> {
    let (job, setup) = (&context.shared.job, &context.shared.setup);
    let mut words = words(line, context).into_iter();
    let mut command = Command::new(words.next().ok_or_else(|| err!("the command is empty"))?);
    command.args(words);
    if is_inline {
        let mut env = environment::read(&job.environment_path(context.index)?)?;
        env.retain(|(name, _)| !name.to_str().is_some_and(variables::is_set_by_jobs));
        let get = |wanted: &str| env.iter().find(|(name, _)| name == wanted).map(|it| it.1.clone());
        command.current_dir(setup.settings.cwd.as_deref().unwrap_or(Path::new(".")));
        command.envs(env.iter().cloned());
        command.envs(share::variables(setup, &|name| get(name).is_some()));
        snapshot::enter(&mut command, job, &setup.settings, get("PYTHONPATH"));
    }
    command.envs(setup.variables(context.attempt));
    command.env(variables::JOB_ID, context.job_id().to_string()).env(variables::DIR, dir);
    command.env(variables::RESULT, result_file).env(variables::PROGRESS, context.unit().progress());
    leave_threads_to_the_command(&mut command, line, context)?;
    if line.is_script {
        add_batch_variables(&mut command, context);
    }
    add_array_variables(&mut command, line, context);
    if !line.is_script {
        add_torch_variables(&mut command, context);
    }
    command.envs(line.env());
    if setup.settings.signal_to_stop() != Signal::TERM && !is_inline {
        shield::restore_behind_mamba(&mut command, context)?;
        if setup.is_batch_step && !job.is_packed() {
            let shims = step::write_shim(context)?;
            let path = env::var_os("PATH").unwrap_or("/usr/bin:/bin".into());
            let path = env::join_paths([shims.clone()].into_iter().chain(env::split_paths(&path)));
            command.envs(
                path.into_iter()
                    .flat_map(|path| [("PATH", path), (variables::SHIMS, shims.clone().into())]),
            );
        }
    }
    Ok(command)
}

fn words(line: &CommandLine, context: &Context) -> Vec<OsString> {
    let (job, settings) = (&context.shared.job, &context.shared.setup.settings);
    let given = Vec::from_iter(line.argv());
    let is_in_the_copy = settings.run_in_snapshot == Some(true)
        && settings.cwd.as_deref().is_some_and(|cwd| snapshot::copy_of(job, cwd).is_some());
    let argv = line.argv().enumerate().map(|(at, word)| match at {
        0 if line.is_script => job.paths.user_script().into(),
        // A bare program name is looked up in PATH, not in the directory.
        0 if !word.as_encoded_bytes().contains(&b'/') => word,
        // A module's name is no path, though its folder has that name.
        1.. if given[at - 1] == "-m" => word,
        _ if is_in_the_copy && Path::new(&word).is_relative() => word,
        _ => snapshot::copy_of(job, Path::new(&word)).map_or(word, PathBuf::into_os_string),
    });
    let shield = shield::IGNORING.map(OsString::from);
    let shield = shield.into_iter().filter(|_| settings.signal_to_stop() != Signal::TERM);
    shield.chain(settings.launcher.iter().flatten().map(OsString::from)).chain(argv).collect()
}

fn leave_threads_to_the_command(
    command: &mut Command,
    line: &CommandLine,
    context: &Context,
) -> Result<()> {
    let script = line.is_script.then(|| files::read(&context.shared.job.paths.user_script()));
    let script = script.transpose()?.flatten().unwrap_or_default();
    let (script, words) = (String::from_utf8_lossy(&script), line.words());
    let mut all_words =
        words.iter().map(String::as_str).chain([&*script]).flat_map(str::split_whitespace);
    let divides =
        all_words.any(|word| DIVIDE_THE_CPUS.contains(&word.rsplit('/').next().unwrap_or(word)));
    // Our counts for BLAS would outrank the one for OpenMP that the command has chosen.
    let has_own = script.contains("export OMP_NUM_THREADS=")
        || line.env().any(|(name, _)| name == "OMP_NUM_THREADS");
    for name in share::default_thread_counts() {
        if divides || has_own && share::BLAS.contains(&name) {
            command.env_remove(name);
        }
    }
    Ok(())
}

/// What an sbatch script expects. Outside Slurm the job's id stands in, which names no job of Slurm's.
fn add_batch_variables(command: &mut Command, context: &Context) {
    let (job, TaskSetup { settings, attempt, cpus, is_in_slurm, .. }) =
        (&context.shared.job, &context.shared.setup);
    let submitted_in = job.spec.submitted_in.as_deref().map(Path::new);
    if let Some(dir) = submitted_in.or(job.spec.options.cwd.as_deref()) {
        let copy = snapshot::copy_of(job, dir).filter(|_| settings.run_in_snapshot == Some(true));
        command.env("SLURM_SUBMIT_DIR", copy.as_deref().unwrap_or(dir));
    }
    if *is_in_slurm {
        return;
    }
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
fn add_array_variables(command: &mut Command, line: &CommandLine, context: &Context) {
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
    command.env("SLURM_ARRAY_TASK_ID", own);
}

fn add_torch_variables(command: &mut Command, context: &Context) {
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
