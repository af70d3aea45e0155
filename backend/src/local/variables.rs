//! The variables that tell a local job's processes where they are.

use std::{env, ffi::OsString, str::FromStr};

use sendoff_store::{Result, err};

use super::{disk::Disk, queue::QueueEntry, request::CPUS_VARIABLE};

pub const QUEUE: &str = "SENDOFF_LOCAL_QUEUE";
pub const JOB: &str = "SENDOFF_LOCAL_JOB";
pub const SLOT: &str = "SENDOFF_LOCAL_SLOT";
pub const RESTARTS: &str = "SENDOFF_LOCAL_RESTARTS";
pub const RANK: &str = "SENDOFF_LOCAL_RANK";
pub const RANKS: &str = "SENDOFF_LOCAL_RANKS";
pub const TOKEN: &str = "SENDOFF_LOCAL_TOKEN";
pub const ALL: [&str; 7] = [QUEUE, JOB, SLOT, RESTARTS, RANK, RANKS, TOKEN];

pub fn of_job(disk: &Disk, entry: &QueueEntry) -> [(&'static str, OsString); 8] {
    [
        (QUEUE, disk.path().into()),
        (JOB, entry.name().to_string().into()),
        (SLOT, entry.first.to_string().into()),
        (RESTARTS, entry.restarts.to_string().into()),
        (RANK, "0".into()),
        (RANKS, entry.ranks.to_string().into()),
        (TOKEN, entry.token().into()),
        // So that the jobs that this one submits count the machine's CPUs alike.
        (CPUS_VARIABLE, entry.of.to_string().into()),
    ]
}

pub fn get<T: FromStr>(name: &str) -> Result<T> {
    env::var(name).ok().and_then(|text| text.parse().ok()).ok_or_else(|| {
        err!(
            "{name} is missing or was changed; only the local queue can start this script, \
             and setup lines must leave that variable alone"
        )
    })
}
