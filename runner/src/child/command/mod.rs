//! Running a command as a task, and judging how it ended.

mod control;
mod conventions;
mod describe;
mod member;
mod on_result;
mod plan;
mod reported;
pub(crate) mod shield;
pub(crate) mod step;
mod stop;
mod streams;
mod warning;
mod watch;

use std::{
    env,
    io::{self, ErrorKind::PermissionDenied},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use nix::errno::Errno;
use sendoff_backend::tree;
use sendoff_job::{CommandLine, variables};
use sendoff_store::{Cause, Codec, Ending, Failure, IoContext, Result, files, json, lock};

pub use self::conventions::add_torch_variables;
pub(crate) use self::{control::CommandControl, member::tasks_of_own_steps, on_result::on_result};
use self::{reported::ReportedMetrics, warning::SaveCheck, watch::Ended};
use super::outcome::{SIGNAL_LAG, wait_for};
use crate::{Context, Delivery, FromTask};

/// Beside a run that is this long, one more query of the scheduler costs nothing.
const LONG_RUN: Duration = Duration::from_secs(600);

/// To sleep for less takes the kernel about this long anyway.
const SHORTEST_SLEEP: Duration = Duration::from_micros(200);

#[allow(clippy::disallowed_methods, reason = "it is the user's program, outside the folder")]
fn is_on_no_path(program: &Path) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    program.parent() == Some(Path::new(""))
        && !env::split_paths(&path).any(|dir| dir.join(program).exists())
}

/// `control` is `None` inline, where the process is the user's own.
pub(super) fn run(
    line: &CommandLine,
    context: &Context,
    control: Option<&CommandControl>,
    delivery: Delivery,
) -> Result<Ending> {
    let (unit, dir, is_inline) = (context.unit(), context.make_dir()?, control.is_none());
    let result_file = unit.reported_result(context.attempt, context.rank());
    let mut command = describe::describe(line, context, (&dir, &result_file), is_inline)?;
    let mut reported = ReportedMetrics::new(context);
    command.env(variables::METRICS, &reported.path);
    let mut pipes = streams::connect(&mut command, context, is_inline)?;
    let (program, began) = (PathBuf::from(command.get_program()), Instant::now());
    let mut saves = SaveCheck::begin(context, dir, line.is_script);
    let ended = match control {
        Some(control) => {
            watch::run(command, context, control, &mut pipes, (&mut saves, &mut reported))
        }
        None => {
            let status = pipes.start().and_then(|()| command.status());
            status.map(|status| Ended { status, was_reached: None, was_warned: false })
        }
    };
    reported.finish();
    if context.shared.job.spec.each_result.is_some() {
        let _ = files::remove(&unit.parent_result(context.attempt, context.rank()));
    }
    let ended = match ended {
        // The kernel names no file when it is a script's interpreter that is missing.
        Err(cause) if line.is_script => {
            Err(cause).doing("start the interpreter in the #! of", &program)
        }
        // A search that meets a closed folder reports that, though the program is in none.
        Err(cause) if cause.kind() == PermissionDenied && is_on_no_path(&program) => {
            Err(io::Error::from(Errno::ENOENT)).doing("start", &program)
        }
        ended => ended.doing("start", &program),
    }?;
    if let Err(cause) = pipes.finish() {
        context
            .warn(&format!("a part of its output is lost, since it could not be written: {cause}"));
    }
    let value = files::read(&result_file)?.map(|text| json::parse(&text));

    let status = ended.status;
    let was_stopped = || {
        control.is_some_and(|control| was_stopped(&ended, line, context, control, began.elapsed()))
    };
    let is_resumable = context.shared.setup.settings.is_resumable();
    // The supervisor judges the failure of a command that cannot resume.
    let is_interrupted =
        !matches!(value, Some(Ok(_))) && (status.success() || is_resumable) && was_stopped();
    saves.finish(is_interrupted);
    let code = tree::exit_code(status);
    Ok(match (value.transpose(), status.signal()) {
        _ if is_interrupted => Ending::Interrupted(Cause::Yielded),
        (Ok(value), _)
            if status.success() || value.is_some() && (was_stopped() || context.interrupted()) =>
        {
            delivery.deliver(Codec::MessagePack, &sendoff_job::command::output(code, value))?;
            Ending::Completed
        }
        (Err(why), _) if status.success() => {
            let message = format!("the file ${} does not hold JSON", variables::RESULT);
            Ending::Failed(Failure::Task { chain: vec![message, why.to_string()] })
        }
        (_, Some(signal)) => Ending::Failed(Failure::Signal { signal }),
        (_, None) => Ending::Failed(Failure::Exit { code }),
    })
}

/// The command as its job would start it, but with this process's streams.
pub(crate) fn describe_for_debugging(line: &CommandLine, context: &Context) -> Result<Command> {
    let (unit, dir) = (context.unit(), context.make_dir()?);
    let result_file = unit.reported_result(context.attempt, 0);
    let mut command = describe::describe(line, context, (&dir, &result_file), false)?;
    command.env(variables::METRICS, unit.reported_metrics(context.attempt));
    if let Some(input) = streams::input(&command, context)? {
        command.stdin(input);
    }
    Ok(command)
}

/// Whether a stop signal may have reached the command, so that its exit proves nothing.
fn was_stopped(
    ended: &Ended,
    line: &CommandLine,
    context: &Context,
    control: &CommandControl,
    run_time: Duration,
) -> bool {
    if let Some(was_reached) = ended.was_reached {
        return was_reached;
    }
    let (shared, setup) = (&context.shared, &context.shared.setup);
    let is_doubtful = setup.settings.is_resumable() || !ended.status.success();
    // The scheduler's signal may be on its way here. Many short commands cannot afford a full wait.
    let can_wait = is_doubtful || setup.is_in_slurm && !shared.job.is_packed();
    let patience = if can_wait { SIGNAL_LAG } else { SIGNAL_LAG.min(run_time / 20) };
    let patience = if patience < SHORTEST_SLEEP { Duration::ZERO } else { patience };
    if wait_for(patience, || control.has_sigterm()) {
        return true;
    }
    // On a busy node no pause is long enough, and a job that has requeued itself exits before any signal.
    let may_have_requeued = setup.is_in_slurm
        && (ended.was_warned
            || run_time >= LONG_RUN
            || line.words().iter().any(|word| word.contains("requeue")));
    if !(is_doubtful || may_have_requeued || setup.is_batch_step) {
        return false;
    }
    shared.tell(&FromTask::AskIfSignalled);
    let mut answer = None;
    while answer.is_none() {
        control.wakeup.sleep(Vec::new(), SIGNAL_LAG);
        answer = lock(&control.orders).answer.take();
    }
    answer == Some(true)
}
