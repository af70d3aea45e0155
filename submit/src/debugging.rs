//! Debugging a job over ssh: this program on the login node, started in the user's terminal.

use std::path::PathBuf;

use sendoff_backend::BackendKind;
use sendoff_job::{StoredJob, build};
use sendoff_store::{Folder, JobId, Result, err};

pub(crate) const ROLE: &str = "start-debugging";

/// The folder, the job, its item, and the words before its program.
type Order = (PathBuf, JobId, u64, Vec<String>);

/// The order is in hexadecimal digits, which every login shell leaves alone.
pub(crate) fn words(job: &StoredJob, item: u64, wrapper: Vec<String>) -> Result<Vec<String>> {
    build::snapshot(&job.folder, BackendKind::Local)?;
    let order: Order = (job.folder.root().into(), job.spec.id, item, wrapper);
    let json =
        serde_json::to_vec(&order).map_err(|why| err!("cannot encode the request: {why}"))?;
    let digits = String::from_iter(json.iter().map(|byte| format!("{byte:02x}")));
    Ok(build::program(&job.folder)?.argv(&[ROLE, &digits]))
}

pub(crate) fn main(args: &[String]) -> Result<i32> {
    let read = |digits: &String| {
        let byte = |at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok();
        let json: Vec<u8> = (0..digits.len()).step_by(2).map(byte).collect::<Option<_>>()?;
        serde_json::from_slice::<Order>(&json).ok()
    };
    let order = args.first().and_then(read);
    let (folder, id, item, wrapper) =
        order.ok_or_else(|| err!("{args:?} names no job to debug"))?;
    sendoff_runner::debug::run(&StoredJob::open(&Folder::new(&folder)?, id)?, item, &wrapper)
}
