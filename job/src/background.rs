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
        let mut running = lock(&self.thread);
        // Nothing could end a wait without it, so at a limit on threads it waits for room.
        while running.is_none() {
            match thread::Builder::new().name(self.name.into()).spawn(self.main) {
                Ok(started) => *running = Some(started.thread().clone()),
                Err(cause) => {
                    sendoff_store::warn!("cannot start a thread, and will try again: {cause}");
                    thread::sleep(Duration::from_secs(1));
                }
            }
        }
        running.iter().for_each(Thread::unpark);
    }
}
