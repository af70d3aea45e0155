//! Running one job or item in the foreground, from what its folder holds and without changing that.
//!
//! Any build [prepares](run) it: the job's environment, directory and setup lines, and a folder for
//! what it writes. The job's own build then runs it.

use std::{
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use sendoff_backend::{Settings, bash, tree};
use sendoff_job::{StoredJob, environment, value, variables};
use sendoff_store::{
    Cause, Ending, Folder, IoContext, JobId, Result, Sealed, Unit, bail, error, files, json,
    notice::printable, snapshots,
};
use serde_json::Value;
use signal_hook::consts::{SIGINT, SIGQUIT};

use crate::{
    Context, Delivery, Shared,
    child::{self, LoadedTask},
    share, snapshot,
    wire::TaskSetup,
};

/// The arguments of this role are read by the job's own build, so they never change.
pub(crate) const DEBUG_ROLE: &str = "debug";
/// A JSON list of the words that go before a command, which only the job's build can describe.
const WRAPPER: &str = "SENDOFF_DEBUG_WRAPPER";

/// Makes a snapshot's launcher script start its program behind the wrapper, which cannot run a script.
const BEHIND_THE_LAUNCHER: &str = r#"wrapper=("${@:2:$1}"); shift $(($1 + 1)); exec() { builtin exec "${wrapper[@]}" "$@"; }; . "$0""#;

/// The settings that an item last had, without those that would reach the job's files or a scheduler.
fn setup_of(job: &StoredJob, item: u64) -> Result<(TaskSetup, PathBuf)> {
    let unit = job.storage.unit_of(item)?.or(job.storage.units()?.get(0)).unwrap_or(0);
    let (view, attempts) = (job.read_unit(unit)?, job.storage.attempts(item)?);
    let settings = Settings { stop_signal: None, ..job.settings(&view)? };
    if settings.ranks() > 1 {
        bail!(
            "job {} has {} ranks, and only a job of one can be debugged",
            job.spec.id,
            settings.ranks()
        );
    }
    let mut setup = TaskSetup::alone(job, item, settings, attempts.max(1));
    setup.cpus = share::cpus(&setup.settings, 0, None);
    setup.attempt.generation = job.storage.checkpoint_generation(item)?;
    Ok((setup, job.environment_path(unit)?))
}

/// Runs an item behind the words of `wrapper`, and gives the exit code.
pub fn run(job: &StoredJob, item: u64, wrapper: &[String]) -> Result<i32> {
    let (job, item) = job.origin(item)?;
    let (id, is_command, program) =
        (job.item_id(item), job.spec.shape.is_command(), &job.spec.program);
    let has_own_build = job.spec.can_debug && files::exists(&program.path)?;
    if !has_own_build && !is_command {
        bail!(
            Refused,
            "job {id} is inline, or of a build that has no `debug`; run it again with Executor::inline and resume_from"
        );
    }
    let own_build = sendoff_job::build::this_program()?;
    let program = if has_own_build { program } else { &own_build };
    let (setup, environment) = setup_of(job, item)?;
    let scratch = tempfile::TempDir::with_prefix("sendoff-debug-")
        .doing("write in", &std::env::temp_dir())?;
    let words = [job.folder.root(), scratch.path()].map(Path::to_string_lossy);
    let mut argv = program.argv(&[DEBUG_ROLE, &words[0], &id.to_string(), &words[1]]);
    if !is_command {
        let before = match files::exists(&snapshots::dir_of(&program.path))? {
            true => {
                let start = ["bash", "-c", BEHIND_THE_LAUNCHER].map(String::from);
                [&start[..], &[argv.remove(0), wrapper.len().to_string()], wrapper].concat()
            }
            false => wrapper.to_vec(),
        };
        argv = [setup.settings.launcher.clone().unwrap_or_default(), before, argv].concat();
    }
    let mut script = String::from("sendoff_words=(\"$@\")\n");
    for line in setup.settings.setup.iter().flatten() {
        script += &format!("eval {} || exit\n", shlex::try_quote(line).unwrap_or_default());
    }
    let mut command = bash();
    command.args(["-c", &(script + "exec -- \"${sendoff_words[@]}\""), "sendoff"]).args(argv);
    let variables = environment::read(&environment)?;
    let get =
        |wanted: &str| variables.iter().find(|(name, _)| name == wanted).map(|it| it.1.clone());
    command.env_clear().envs(variables.iter().cloned()).envs(program.env.iter().cloned());
    command.envs(
        ["TERM", "DISPLAY"].into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))),
    );
    command.envs(share::variables(&setup, &|name| get(name).is_some()));
    command
        .env(variables::JOB_ID, job.spec.id.to_string())
        .env(WRAPPER, Value::from(wrapper).to_string());
    command.current_dir(setup.settings.cwd.as_deref().unwrap_or(Path::new(".")));
    snapshot::enter(&mut command, job, &setup.settings, get("PYTHONPATH"));
    // Ctrl-C is for the debugger, and this process has to stay and remove its folder.
    let caught =
        [SIGINT, SIGQUIT].map(|signal| signal_hook::flag::register(signal, Arc::default()));
    let status = command
        .status()
        .doing("start bash in", setup.settings.cwd.as_deref().unwrap_or(Path::new(".")));
    caught
        .into_iter()
        .flatten()
        .for_each(|handler| _ = signal_hook::low_level::unregister(handler));
    let written = Unit::at(scratch.path().into()).reported_result(setup.attempt.number, 0);
    if let Some(result) = files::read(&written)?.and_then(|text| json::parse(&text).ok()) {
        eprintln!("sendoff: its result is {result}");
    }
    status.map(tree::exit_code)
}

pub(crate) fn main(args: &[String]) -> Result<i32> {
    let [folder, id, scratch] = args else { bail!("a job cannot be debugged with {args:?}") };
    let id: JobId = id.parse()?;
    let job = Arc::new(StoredJob::open(&Folder::new(Path::new(folder))?, id)?);
    let (mut setup, _) = setup_of(&job, id.index().unwrap_or(0))?;
    let wrapper = std::env::var(WRAPPER)
        .ok()
        .and_then(|words| serde_json::from_str::<Vec<String>>(&words).ok());
    setup.settings.launcher.get_or_insert_default().extend(wrapper.unwrap_or_default());
    let shared = Shared::new(job.clone(), setup, |_| {});
    shared.set_time_left(None);
    // A debugger may start this again, and each start is from the job's own state.
    let scratch = Unit::at(scratch.into());
    for path in files::children(scratch.dir()) {
        let _ = std::fs::remove_dir_all(&path).or_else(|_| std::fs::remove_file(&path));
    }
    let (context, result) = (Context::apart(&shared, scratch.clone()), scratch.result(0, 0));
    let work = || {
        let run = |mut task: LoadedTask| match task.command(&context)? {
            Some(line) => {
                let mut command = child::describe_for_debugging(&line, &context)?;
                let cause = command.exec();
                Err(error::io("start", Path::new(command.get_program()), cause).into())
            }
            None => Ok(task.run(&context, Delivery::File(&result))),
        };
        LoadedTask::load(&job, None).and_then(run).unwrap_or_else(|ending| ending)
    };
    child::note_first_thread();
    let ending = Some(work())
        .filter(|it| !child::needs_own_thread(it))
        .unwrap_or_else(|| child::on_own_thread(work));
    let said = match &ending {
        Ending::Completed => {
            let file = Sealed::open(&result)?;
            let shown = value::decode::<Value>(&file.label, file.body, &"the result");
            shown.map_or("it has completed".into(), |result| format!("its result is {result}"))
        }
        Ending::Failed(failure) => failure.to_string(),
        Ending::Interrupted(Cause::Requeued) => {
            "its parent has no result yet; wait for that".into()
        }
        Ending::Interrupted(_) => "the task stopped, to be started again".into(),
    };
    eprintln!("sendoff: {}", printable(&said));
    Ok(i32::from(ending != Ending::Completed))
}
