//! The process that runs the task. Its standard input starts as a socket to its supervisor.

mod command;
pub(crate) mod panics;
mod slot;
mod spare;
pub(crate) mod wire;
pub(crate) mod work;

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    path::Path,
    sync::{Arc, Mutex, mpsc},
};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::{dup2_stderr, dup2_stdin, dup2_stdout, getpgrp},
};
use sendoff_backend::tree;
use sendoff_job::StoredJob;
use sendoff_store::{
    Failure, Folder, Result,
    error::{self, Doing},
    files,
    journal::Ending,
    lock,
    unit::Stream,
};
use wire::{Brief, Note, Order};
use work::Work;

use crate::{Context, context::Shared, supervisor::signals, task::Delivery};

pub(crate) use slot::settle;

pub(crate) fn main() -> Result<i32> {
    let (socket, mut orders, brief) = connect().map_err(|cause| {
        error::invalid(format!(
            "the task cannot hear its supervisor ({cause}); a launcher must pass on standard input"
        ))
    })?;
    let job = Arc::new(StoredJob::open(&Folder::new(&brief.folder)?, brief.job)?);
    let socket = Mutex::new(socket);
    let tell = move |note: &Note| wire::send(&lock(&socket), note);
    let shared =
        Shared::new(job.clone(), brief.settings, brief.unit, (brief.attempt, brief.rank), tell);
    let spare = spare::Spare::of_slot(&job, brief.unit, shared.attempt.number);
    let control = Arc::new(command::Control::new(spare));
    let fail = |cause| error::io("set up", Path::new("the task's process"), cause);
    for flag in [&control.was_signalled, &shared.stopping, &shared.attention] {
        signal_hook::flag::register(Signal::SIGTERM as i32, flag.clone()).map_err(fail)?;
    }
    if job.spec.shape.is_command() {
        signals::outlive_user_signals().map_err(fail)?;
        tree::adopt_orphans();
    }
    let reporter = shared.clone();
    panics::watch(move |panic| reporter.tell(&Note::Panicked(panic.clone())));

    let (ranges, claimed) = mpsc::channel();
    let (listener, commands) = (shared.clone(), control.clone());
    let obey = move || {
        let mut ranges = Some(ranges);
        while let Ok(order) = receive(&mut orders) {
            match order {
                Order::Stop => {
                    listener.stop();
                    commands.stop(&listener.settings);
                    ranges = None;
                }
                Order::CutShort => commands.cut_short(),
                Order::Settled => commands.settle(),
                Order::TimeLeft(left) => listener.set_time_left(left),
                Order::Range { range, take } => {
                    let _ = ranges.as_ref().map(|ranges| ranges.send((range, take)));
                }
            }
        }
        // With its supervisor gone, the task would run on beside its own next attempt.
        tree::signal_all(Signal::SIGKILL as i32);
        let _ = killpg(getpgrp(), Signal::SIGKILL);
    };
    std::thread::Builder::new().name("sendoff-orders".into()).spawn(obey).map_err(fail)?;

    let unit = job.unit(brief.unit);
    print_to(&files::append(&unit.log(Stream::Stdout, brief.rank.rank))?, None)
        .doing("print to", unit.dir())?;
    let mut context = Context::new(shared.clone(), brief.unit);
    let ending = match Work::load(&job, Some(control)) {
        Ok(mut work) if job.is_packed() => {
            slot::run(&mut work, &mut context, &claimed).unwrap_or_else(launch_failure)
        }
        Ok(mut work) => run_alone(&mut work, &context),
        Err(failure) => Ending::Failed(failure),
    };
    let _ = io::stdout().flush();
    shared.tell(&Note::Ended(ending.clone()));
    Ok(i32::from(ending != Ending::Completed))
}

fn launch_failure(error: sendoff_store::Error) -> Ending {
    Ending::Failed(Failure::Launch { message: error.to_string() })
}

/// Runs the one item that this process is for.
pub(crate) fn run_alone(work: &mut Work, context: &Context) -> Ending {
    let (unit, rank, world_size) = (context.unit(), context.rank(), context.world_size());
    let ending = work.run(context, Delivery::File(&unit.result(context.attempt, rank)));
    if ending == Ending::Completed && world_size > 1 && context.shared.retire().is_ok() {
        let _ =
            unit.checkpoints(context.generation).mark_finished(context.attempt, rank, world_size);
    }
    context.shared.flush_progress();
    ending
}

fn connect() -> io::Result<(UnixStream, BufReader<UnixStream>, Brief)> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    dup2_stdin(File::open("/dev/null")?)?;
    let mut orders = BufReader::new(socket.try_clone()?);
    let brief = receive(&mut orders)?;
    Ok((socket, orders, brief))
}

fn receive<T: serde::de::DeserializeOwned>(from: &mut impl BufRead) -> io::Result<T> {
    let mut line = String::new();
    from.read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

/// Standard output starts as /dev/null, which keeps libtest's banner out of the log.
pub(crate) fn print_to(stdout: &File, stderr: Option<&File>) -> io::Result<()> {
    io::stdout().flush()?;
    dup2_stdout(stdout)?;
    Ok(stderr.map_or(Ok(()), dup2_stderr)?)
}
