//! The handles among a task's captures and inputs. serde gives them no other way to speak up.

use std::cell::{Cell, RefCell};

use sendoff_store::{Fingerprint, JobId, Result};
use serde::Serialize;

thread_local! {
    static NOTED: RefCell<Option<Vec<JobId>>> = const { RefCell::new(None) };
    static IS_FOR_A_FINGERPRINT: Cell<bool> = const { Cell::new(false) };
}

/// Runs `encode`, and gives the jobs whose handles it has encoded.
pub(crate) fn collect<T>(encode: impl FnOnce() -> T) -> (T, Vec<JobId>) {
    // An iterator of inputs may submit jobs of its own.
    let outer = NOTED.replace(Some(Vec::new()));
    let encoded = encode();
    let mut jobs = NOTED.replace(outer).unwrap_or_default();
    jobs.sort_unstable();
    jobs.dedup();
    (encoded, jobs)
}

/// A handle calls this when it is encoded.
pub fn note(job: JobId) {
    NOTED.with_borrow_mut(|noted| {
        noted.iter_mut().filter(|it| it.last() != Some(&job)).for_each(|it| it.push(job))
    });
}

/// A value's fingerprint, in which a handle stands for its items and not for its id.
pub fn fingerprint<T: Serialize + ?Sized>(value: &T) -> Result<Fingerprint> {
    struct Reset(bool);
    impl Drop for Reset {
        fn drop(&mut self) {
            IS_FOR_A_FINGERPRINT.set(self.0);
        }
    }
    let _reset = Reset(IS_FOR_A_FINGERPRINT.replace(true));
    Fingerprint::of(value)
}

pub fn is_for_a_fingerprint() -> bool {
    IS_FOR_A_FINGERPRINT.get()
}
