//! Grid Engine's commands, and the settings that `qconf` shows.

use std::{collections::HashMap, sync::Mutex};

use sendoff_options::BackendColumn;
use sendoff_store::{Result, lock};

use crate::qsub::Client;

pub(super) const CLIENT: Client = Client {
    column: BackendColumn::GridEngine,
    landmark: "qconf",
    silence: &[
        "commlib error",
        "unable to send message",
        "unable to contact",
        "failed receiving gdi",
        "SGE_ROOT",
    ],
    full: &["jobs are allowed per"],
    ended: &["does not exist", "already in deletion"],
};

/// What `qconf` shows for these arguments. A process asks once.
pub(super) fn configuration(words: &[&str]) -> Result<String> {
    static KNOWN: Mutex<Option<HashMap<String, String>>> = Mutex::new(None);
    if let Some(text) = lock(&KNOWN).get_or_insert_default().get(&words.join(" ")) {
        return Ok(text.clone());
    }
    let text = CLIENT.call("qconf", words, "show its settings")?.replace("\\\n", " ");
    lock(&KNOWN).get_or_insert_default().insert(words.join(" "), text.clone());
    Ok(text)
}

/// The rest of the line that begins with `name`.
pub(super) fn value<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines()
        .find_map(|line| line.strip_prefix(name).filter(|rest| rest.starts_with([' ', '\t'])))
        .map(str::trim)
}

/// The resources that `qstat -j` shows a job to have asked for.
pub(super) fn requested(id: &str) -> Result<Vec<String>> {
    let shown = CLIENT.call("qstat", &["-j", id], "show the job")?;
    Ok(value(&shown, "hard resource_list:")
        .into_iter()
        .flat_map(|list| list.split(','))
        .map(String::from)
        .collect())
}

/// Whether the site lets a job's exit code queue it again.
pub(super) fn allows_requeue() -> Result<bool> {
    let parameters =
        value(&configuration(&["-sconf"])?, "qmaster_params").unwrap_or_default().to_uppercase();
    let forbids = |word: &str| {
        matches!(word, "FORBID_RESCHEDULE" | "FORBID_RESCHEDULE=TRUE" | "FORBID_RESCHEDULE=1")
    };
    Ok(!parameters.split([' ', ',', ';']).any(forbids))
}
