//! PBS's commands, and the text in which `qstat -fw` shows jobs, queues and servers.

use std::{collections::HashMap, time::Duration};

use sendoff_options::BackendColumn;
use sendoff_store::Result;

use crate::qsub::Client;

pub(super) const CLIENT: Client = Client {
    column: BackendColumn::Pbs,
    landmark: "pbs_rstat",
    silence: &[
        "cannot connect",
        "Connection refused",
        "Communication failure",
        "End of File",
        "timed out",
        "pbsconf error",
        "Premature end",
    ],
    full: &["would exceed", "Maximum number of jobs"],
    ended: &["Unknown Job Id", "Job has finished", "invalid for state of job"],
};

/// PBS's default for a queue's `kill_delay`.
pub(super) const KILL_DELAY: Duration = Duration::from_secs(10);

pub(super) type Attributes<'a> = HashMap<&'a str, &'a str>;

/// Each object's name and attributes.
pub(super) fn objects(text: &str) -> Vec<(&str, Attributes<'_>)> {
    let mut all = Vec::<(_, Attributes)>::new();
    for line in text.lines() {
        match (line.strip_prefix("    ").and_then(|line| line.split_once(" = ")), all.last_mut()) {
            // A line break in a value must not replace an attribute that came before it.
            (Some((name, value)), Some((_, attributes))) => {
                _ = attributes.entry(name).or_insert(value)
            }
            _ => {
                let name = ["Job Id: ", "Queue: ", "Server: "]
                    .iter()
                    .find_map(|start| line.strip_prefix(start));
                all.extend(name.map(|name| (name.trim(), Attributes::new())));
            }
        }
    }
    all
}

pub(super) fn server() -> Result<String> {
    CLIENT.call("qstat", &["-Bfw"], "describe itself")
}

/// An attribute of the first object in `text`.
pub(super) fn attribute<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    objects(text).first()?.1.get(name).copied()
}
