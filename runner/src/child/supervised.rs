//! The `main` of a task's process whose parent is a supervisor.

use std::{
    io::{self, Write},
    path::Path,
    sync::{Arc, mpsc},
};

use nix::sys::signal::{Signal, raise};
use sendoff_backend::tree;
use sendoff_store::{Ending, Result, error};

use super::{
    command::CommandControl,
    own_thread::{needs_own_thread, on_own_thread},
    slot, start,
    work::LoadedTask,
};
use crate::{Context, FromTask, wire::ToTask};

pub(crate) fn main() -> Result<i32> {
    let (shared, mut from, _) = start::start()?;
    let fail = |cause| error::io("set up", Path::new("the task's process"), cause);
    let control = shared.job.spec.shape.is_command().then(|| {
        tree::adopt_orphans();
        CommandControl::install(&shared.setup.settings).map(Arc::new)
    });
    let control = control.transpose()?;
    let (ranges, claimed) = mpsc::channel();
    let (task, command) = (shared.clone(), control.clone());
    let listen = move || {
        let mut ranges = Some(ranges);
        while let Ok(message) = start::receive(&mut from) {
            match message {
                ToTask::Stop => {
                    task.stop();
                    command.iter().for_each(|command| command.stop());
                    ranges = None;
                }
                ToTask::CutShort => command.iter().for_each(|command| command.cut_short()),
                ToTask::PassOn(signal) => command.iter().for_each(|it| it.pass_on(signal)),
                ToTask::Look => task.look_for_votes(),
                ToTask::Answered(answer) => command.iter().for_each(|it| it.note_answer(answer)),
                ToTask::TimeLeft(left) => task.set_time_left(left),
                ToTask::Range(range, claim, ready) => {
                    _ = ranges.as_ref().map(|to| to.send((range, claim, ready)))
                }
            }
        }
        // With its supervisor gone, the task would run on beside its own next attempt.
        tree::signal_all(Signal::SIGKILL as i32);
        if !task.setup.is_batch_step || command.is_none() {
            let _ = nix::sys::signal::killpg(nix::unistd::getpgrp(), Signal::SIGKILL);
        }
        let _ = raise(Signal::SIGKILL);
    };
    std::thread::Builder::new().name("sendoff-orders".into()).spawn(listen).map_err(fail)?;

    let mut context = Context::new(&shared);
    let mut work =
        |claimed: &mpsc::Receiver<_>| match LoadedTask::load(&shared.job, control.clone()) {
            Ok(mut task) if shared.job.is_packed() => {
                slot::run(&mut task, &mut context, claimed).unwrap_or_else(Ending::launch_failure)
            }
            Ok(mut task) => task.run_alone(&context),
            Err(ending) => ending,
        };
    let mut ending = work(&claimed);
    if needs_own_thread(&ending) {
        ending = on_own_thread(move || work(&claimed));
    }
    let _ = io::stdout().flush();
    shared.tell(&FromTask::Ended(ending.clone()));
    Ok(i32::from(ending != Ending::Completed))
}
