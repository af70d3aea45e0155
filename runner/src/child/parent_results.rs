//! The inputs of a map over results, which are read as its items come up.

use std::{collections::VecDeque, io::Read, sync::Arc};

use sendoff_job::{Encoded, StoredJob};
use sendoff_store::{Cause, Ending, Failure, IoContext, Result};

pub(super) struct ParentResults {
    pub array: Arc<StoredJob>,
    /// Results that have been read ahead, and the item of the first.
    page: (u64, VecDeque<Result<Encoded>>),
    /// Nothing is read ahead from this item on.
    end: u64,
}

impl ParentResults {
    pub fn new(array: Arc<StoredJob>) -> Self {
        Self { array, page: Default::default(), end: 0 }
    }

    /// Forgets what has been read, and says that the items before `end` are next.
    pub fn expect_up_to(&mut self, end: u64) {
        (self.page, self.end) = (Default::default(), end);
    }

    /// The encoded result of an item's parent, or how the item ends for want of it.
    pub fn take(&mut self, item: u64) -> Result<Vec<u8>, Ending> {
        if self.page.0 != item || self.page.1.is_empty() {
            self.page = (item, self.array.results(item..self.end.max(item + 1), 0).into());
        }
        self.page.0 += 1;
        match self.page.1.pop_front() {
            Some(Ok(Encoded::Bytes(bytes))) => Ok(bytes),
            Some(Ok(Encoded::File(mut file))) => {
                let mut bytes = Vec::new();
                Ok(file.body.read_to_end(&mut bytes).doing("read", &file.path).map(|_| bytes)?)
            }
            Some(Err(error)) => Err(match error.failure() {
                Some(Failure::Pruned) => Ending::Failed(Failure::Pruned),
                Some(_) => Ending::Failed(Failure::Dependency { parent: self.array.item_id(item) }),
                None => Ending::Failed(Failure::Task { chain: vec![error.to_string()] }),
            }),
            // The parent has just been restarted.
            None => Err(Ending::Interrupted(Cause::Requeued)),
        }
    }
}
