//! A job in a folder that only the agent sees.

use std::{ops::Range, sync::Arc};

use sendoff_job::{Encoded, JobSpec};
use serde::de::DeserializeOwned;

use super::{
    connection::Connection,
    wire::{Address, Reply, Request},
};
use crate::{Result, link::Call};

pub(crate) struct RemoteJob {
    pub(super) connection: Arc<Connection>,
    pub(super) address: Address,
    pub spec: JobSpec,
}

impl RemoteJob {
    pub fn is_connected(&self) -> bool {
        self.connection.is_open()
    }

    pub fn call<T: DeserializeOwned>(&self, call: Call) -> Result<T> {
        let (changes_something, folder) = (call.changes_something(), &self.address.folder);
        let request = Request::Call(self.address.clone(), call);
        if changes_something {
            self.connection.order(folder, request)
        } else {
            self.connection.ask(folder, &request)
        }
    }

    pub fn first_unfinished(&self, spans: &[Range<u64>]) -> Result<Vec<u64>> {
        match spans.iter().all(Range::is_empty) {
            true => Ok(spans.iter().map(|span| span.end).collect()),
            false => self.connection.first_unfinished((self.address.clone(), spans.to_vec())),
        }
    }

    pub fn outcomes(&self, items: Range<u64>, rank: u32) -> Vec<Result<Encoded>> {
        let request = Request::Outcomes(self.address.clone(), items, rank);
        match self.connection.ask::<Vec<Reply>>(&self.address.folder, &request) {
            Ok(outcomes) => {
                outcomes.into_iter().map(|sent| Ok(Encoded::Bytes(sent?.into_vec()))).collect()
            }
            Err(error) => vec![Err(error)],
        }
    }
}
