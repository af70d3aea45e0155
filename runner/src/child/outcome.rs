//! Turning what a task returned, or its panic, into an ending.

use std::{
    io::{self, ErrorKind::*},
    sync::atomic::{AtomicI64, Ordering::SeqCst},
    time::{Duration, Instant},
};

use nix::sys::resource::{UsageWho, getrusage};
use sendoff_store::{Cause, Ending, Error, ErrorKind, Failure, Result};

use super::panics;
use crate::{Body, Context, Delivery, context::Pruned};

/// A scheduler signals a job's processes one by one, so a task's subprocess may die this much sooner.
pub const SIGNAL_LAG: Duration = Duration::from_millis(200);

/// Runs `call`. Its panic, and its error, which comes from sendoff and not from the task, are endings.
pub fn catch<T>(call: impl FnOnce() -> Result<T>) -> Result<T, Ending> {
    panics::catch(call).map_err(Ending::Failed)?.map_err(Ending::launch_failure)
}

/// Calls a closure. A stop is given as `Yielded`, since only the supervisor knows a better cause.
pub fn run_body(body: &mut Body, context: &Context, input: &[u8], delivery: Delivery) -> Ending {
    let returned = body(context, input, delivery);
    let was_told_to_stop = context.shared.was_told_to_stop.swap(false, SeqCst);
    let Err(error) = returned else {
        if was_told_to_stop {
            context.warn(
                "the task returned Ok after `checkpoint` had told it to stop, so it counts as completed; \
                 pass that error up with `?`, and name your own errors with `fails_with`",
            );
        }
        return Ending::Completed;
    };
    if error.chain().any(|cause| cause.is::<Pruned>()) {
        return Ending::Failed(Failure::Pruned);
    }
    let mut own = error.chain().filter_map(|cause| cause.downcast_ref::<Error>());
    if own.any(|error| error.kind() == ErrorKind::Stopped) {
        return Ending::Interrupted(Cause::Yielded);
    }
    let closed = [
        BrokenPipe,
        ConnectionAborted,
        ConnectionRefused,
        ConnectionReset,
        NotConnected,
        UnexpectedEof,
    ];
    let mut of_io = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    let is_lost = of_io.any(|error| closed.contains(&error.kind()));
    context.shared.is_connection_lost.store(is_lost, SeqCst);
    let chain = error.chain().take(64).map(|cause| panics::shorten(cause.to_string())).collect();
    Ending::Failed(Failure::Task { chain })
}

/// After one of many items has failed, waits a moment for a stop that may have been the cause.
///
/// A million quick failures cannot afford that. So it waits only if a subprocess or a connection has
/// ended, or if the item, which started at `began`, took longer than the wait.
pub fn await_late_signal(context: &Context, ending: &Ending, began: Instant) {
    // This count grows whenever a child is reaped.
    static CHILD_FAULTS: AtomicI64 = AtomicI64::new(0);
    let Ending::Failed(failure) = ending else { return };
    let may_be_a_stop = match failure {
        Failure::Task { .. } | Failure::Panic { .. } => {
            let faults =
                getrusage(UsageWho::RUSAGE_CHILDREN).map_or(0, |used| used.minor_page_faults());
            (CHILD_FAULTS.swap(faults, SeqCst) != faults)
                | context.shared.is_connection_lost.swap(false, SeqCst)
        }
        other => matches!(other, Failure::Signal { .. } | Failure::Exit { code: 128.. }),
    };
    if may_be_a_stop || began.elapsed() > SIGNAL_LAG {
        wait_for(SIGNAL_LAG, || context.interrupted());
    }
}

/// Polls, less and less often, until `is_done` or for `patience`, and says whether it is done.
pub(super) fn wait_for(patience: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let (began, [shortest, longest]) = (Instant::now(), [1, 250].map(Duration::from_millis));
    while !is_done() {
        let Some(left) = patience.checked_sub(began.elapsed()) else { return false };
        std::thread::sleep((began.elapsed() / 4).clamp(shortest, longest).min(left));
    }
    true
}
