//! The memory that a large capture takes in each process.

use std::{os::unix::process::parent_id, path::PathBuf, process};

use anyhow::{Result, bail, ensure};
use sendoff::{Executor, Options, Value, task};
use serde::{Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;
use serde_json::json;

use crate::{Args, peak_bytes};

/// `FOLDER KIND BYTES`
pub fn measure(mut args: Args) -> Result<Value> {
    let executor = Executor::local(args.next::<PathBuf>()?)?.with(Options::new().workers(2));
    let (kind, bytes): (String, usize) = (args.next()?, args.next()?);
    match kind.as_str() {
        "floats" => peaks(&executor, (0..bytes / 8).map(|at| at as f64).collect::<Vec<_>>()),
        "text" => peaks(&executor, "0123456789".repeat(bytes / 10)),
        "bytes" => peaks(&executor, ByteBuf::from([0, 127, 128, 255].repeat(bytes / 4))),
        _ => bail!("there is no kind of capture named {kind}"),
    }
}

trait Table: Serialize + DeserializeOwned + Send + 'static {
    fn sum(&self) -> u64;
}

impl Table for Vec<f64> {
    fn sum(&self) -> u64 {
        self.iter().map(|number| *number as u64).sum()
    }
}

impl Table for String {
    fn sum(&self) -> u64 {
        self.bytes().map(u64::from).sum()
    }
}

impl Table for ByteBuf {
    fn sum(&self) -> u64 {
        self.iter().copied().map(u64::from).sum()
    }
}

fn peaks(executor: &Executor, table: impl Table) -> Result<Value> {
    let wanted = table.sum();
    let array = executor.map(
        0..4,
        task!([table], |_, _item: u32| {
            Ok((table.sum(), peak_bytes(process::id())?, peak_bytes(parent_id())?))
        }),
    )?;
    let (mut task, mut supervisor) = (0, 0);
    for result in array.results() {
        let (sum, own, parent) = result?;
        ensure!(sum == wanted);
        (task, supervisor) = (task.max(own), supervisor.max(parent));
    }
    Ok(json!({ "submitter": peak_bytes(process::id())?, "supervisor": supervisor, "task": task }))
}
