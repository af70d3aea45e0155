//! Threads that serve the whole process.

use std::{
    sync::Mutex,
    thread::{self, Thread},
    time::Duration,
};

use sendoff_store::lock;

/// A thread that starts when it is first needed, and lasts as long as the process.
pub struct Background {
    name: &'static str,
    main: fn(),
    thread: Mutex<Option<Thread>>,
}

impl Background {
    pub const fn new(name: &'static str, main: fn()) -> Self {
        Self { name, main, thread: Mutex::new(None) }
    }

    pub fn wake(&self) {
        lock(&self.thread).get_or_insert_with(|| spawn(self.name, self.main)).unpark();
    }
}

/// Starts a thread that waits depend on. At a limit on threads it waits for room, since failing
/// would leave those waits without an end.
pub(crate) fn spawn(name: &str, main: impl FnOnce() + Clone + Send + 'static) -> Thread {
    loop {
        match thread::Builder::new().name(name.into()).spawn(main.clone()) {
            Ok(started) => return started.thread().clone(),
            Err(cause) => {
                sendoff_store::warn!("cannot start a thread, and will try again: {cause}")
            }
        }
        thread::sleep(Duration::from_secs(1));
    }
}
