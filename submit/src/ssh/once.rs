//! Doing a request once, though a client that lost its connection sends it again to another agent.

use std::{
    fs,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use sendoff_store::{
    error,
    files::{self, PendingFile, SECRET},
    process::Process,
};

use super::wire::{self, Reply};
use crate::{ErrorKind, Result};

/// How long an agent on another login node gets to finish the request.
const PATIENCE: Duration = Duration::from_secs(120);

fn paths(folder: &Path, token: &str) -> [PathBuf; 2] {
    ["json", "reply"].map(|extension| folder.join(format!("requests/{token}.{extension}")))
}

/// `run` is told whether an agent has died in the middle of this request.
pub(super) fn once(
    folder: &Path,
    token: &str,
    run: impl FnOnce(bool) -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let [claim, kept] = paths(folder, token);
    let is_first = files::claim_json(&claim, &Process::current())?;
    if !is_first {
        let (holder, began) = (files::expect_json::<Process>(&claim)?, Instant::now());
        loop {
            let may_yet_answer = holder.is_alive().unwrap_or(began.elapsed() < PATIENCE);
            files::list(&folder.join("requests"))?;
            if let Some(reply) = files::if_present(fs::read(&kept), &kept)? {
                return Ok(wire::decode::<Reply>(&reply)??.into_vec());
            }
            if !may_yet_answer {
                break;
            }
            sleep(Duration::from_millis(100));
        }
    }
    let answer = run(!is_first);
    let reply: Reply = answer.clone().map(Into::into).map_err(Into::into);
    // Without it a repeat is treated as cut short, which is safe.
    let _ = wire::encode(&reply)
        .and_then(|bytes| PendingFile::holding(&kept, SECRET, &bytes)?.replace());
    answer
}

pub(super) fn forget(folder: &Path, token: &str) {
    paths(folder, token).iter().for_each(|path| drop(fs::remove_file(path)));
}

pub(super) fn cut_short() -> crate::Error {
    let message = "the agent on the login node was killed in the middle of this request; see the job's state, and repeat it if need be";
    error::new(ErrorKind::Unreachable, message)
}
