//! Turning a panic into a `Failure`, also where it aborts.

use std::{
    any::Any,
    backtrace::{Backtrace, BacktraceStatus},
    cell::RefCell,
    panic::{self, AssertUnwindSafe},
    sync::{Once, OnceLock},
};

use sendoff_store::Failure;

use super::own_thread::is_cured_by_own_thread;

/// A message or a backtrace is cut to this, so that a failure stays small.
const MAX_TEXT_BYTES: usize = 16 << 10;

type Watcher = Box<dyn Fn(&Failure) + Send + Sync>;
static WATCHER: OnceLock<Watcher> = OnceLock::new();

thread_local! {
    static LAST: RefCell<Option<Failure>> = const { RefCell::new(None) };
}

pub(super) fn shorten(mut text: String) -> String {
    let end = (0..=MAX_TEXT_BYTES.min(text.len())).rfind(|end| text.is_char_boundary(*end));
    text.truncate(end.unwrap_or(0));
    text
}

fn message_of(payload: &(dyn Any + Send)) -> String {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    let text = payload.downcast_ref::<&str>().copied().or(owned);
    shorten(text.unwrap_or("a value that is not text").to_owned())
}

/// Has every panic of this process reported as it happens.
pub(crate) fn watch(watcher: impl Fn(&Failure) + Send + Sync + 'static) {
    let _ = WATCHER.set(Box::new(watcher));
}

pub(crate) fn catch<T>(call: impl FnOnce() -> T) -> Result<T, Failure> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if is_cured_by_own_thread(&message_of(info.payload())) {
                return;
            }
            // An inline task shares this hook with its submitter, whose panics should stay cheap.
            let backtrace =
                WATCHER.get().map_or_else(Backtrace::capture, |_| Backtrace::force_capture());
            let failure = Failure::Panic {
                message: message_of(info.payload()),
                location: info.location().map(ToString::to_string),
                backtrace: (backtrace.status() == BacktraceStatus::Captured)
                    .then(|| shorten(backtrace.to_string())),
            };
            if let Some(watcher) = WATCHER.get() {
                watcher(&failure);
            }
            let _ = LAST.try_with(|last| last.replace(Some(failure)));
            earlier(info);
        }));
    });
    panic::catch_unwind(AssertUnwindSafe(call)).map_err(|payload| {
        // A panic from another thread, or past a hook of the task's own, has only its message.
        let message = message_of(&*payload);
        let is_it =
            |last: &_| matches!(last, Failure::Panic { message: seen, .. } if *seen == message);
        let hooked = LAST.take().filter(is_it);
        hooked.unwrap_or(Failure::Panic { message, location: None, backtrace: None })
    })
}
