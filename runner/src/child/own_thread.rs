//! Giving a task a thread that is outside the async runtime in which `init` was called.
//!
//! A task starts in the thread that called `init`, since it may rely on that thread's runtime or its
//! thread-locals. tokio refuses to start another runtime there, and only then does the task start
//! over in a new thread. No other way tells the two kinds of task apart without a dependency on tokio.

use std::{cell::Cell, thread};

use nix::sys::resource::{Resource, getrlimit};
use sendoff_store::{Ending, Failure};

const REFUSAL: &str = "Cannot start a runtime from within a runtime";
const STACK_BYTES: [u64; 2] = [8 << 20, 1 << 30];

thread_local! {
    static IS_FIRST_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Notes that this thread has called `init` in a task's process.
pub(crate) fn note_first_thread() {
    IS_FIRST_THREAD.set(cfg!(panic = "unwind"));
}

pub(super) fn is_cured_by_own_thread(panic_message: &str) -> bool {
    panic_message.starts_with(REFUSAL) && IS_FIRST_THREAD.try_with(Cell::get) == Ok(true)
}

pub fn needs_own_thread(ending: &Ending) -> bool {
    matches!(ending, Ending::Failed(Failure::Panic { message, .. }) if is_cured_by_own_thread(message))
}

/// Runs `work` in a thread whose stack is as large as the main thread's.
pub fn on_own_thread(work: impl FnOnce() -> Ending + Send) -> Ending {
    let limit = getrlimit(Resource::RLIMIT_STACK).map_or(0, |(soft, _)| soft);
    let stack = limit.clamp(STACK_BYTES[0], STACK_BYTES[1]) as usize;
    let thread = thread::Builder::new().name("sendoff-task".into()).stack_size(stack);
    thread::scope(|scope| match thread.spawn_scoped(scope, work) {
        Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        Err(cause) => Ending::launch_failure(format!("cannot start a thread: {cause}")),
    })
}
