//! What is particular to each scheduler that has a `qsub`.

use std::{collections::HashMap, time::Duration};

use sendoff_store::Result;

use super::{client::Client, dialect::Dialect};
use crate::{Control, Finding, Launch, SchedulerId, Settings, Status};

/// A job or an element, as a listing has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Row {
    pub name: String,
    pub status: Status,
}

/// The rows by their ids. An array has one for each element.
pub(crate) type Listing = HashMap<String, Row>;

/// The scheduler's parts of a job's script.
pub(crate) struct ShellParts {
    /// Expressions for the id that the receipt has for this slot, and for the slot.
    pub id: &'static str,
    pub slot: &'static str,
    /// A command that prints the hosts that have room for a node's ranks, one on each line.
    pub hosts: String,
    /// A command that runs bash on `$sendoff_host`, with the arguments `$@`.
    pub on_host: &'static str,
    /// The signals that warn of a kill, and of a suspension.
    pub kill_signal: &'static str,
    pub suspension_signal: Option<&'static str>,
    /// The signals that the job's processes are to ignore.
    pub ignored: Vec<&'static str>,
}

pub(crate) trait Scheduler: Send + Sync + Default + 'static {
    const CLIENT: Client;
    const DIALECT: Dialect;
    /// True if a script would run below a login shell, which any signal ends, and the job with it.
    const RUNS_SCRIPTS_BELOW_A_SHELL: bool;
    /// The options of `qsub` that sendoff has to control.
    const RESERVED: &[&str];

    /// The arguments of `qsub` that the options stand for.
    fn request(settings: &Settings) -> Result<Vec<String>>;

    /// The arguments for an array of this many elements, of which so many may run at once.
    fn array(count: u64, max_running: Option<u32>) -> Vec<String>;

    /// The arguments that have a job wait for these jobs and whole arrays, however they end.
    /// `own` is among them if the job is to follow that one.
    fn dependency(after: Vec<String>, own: Option<&str>) -> Result<Vec<String>>;

    /// Whether a job that it has just taken is gone, as when one that it depends on had just ended.
    /// The submitter has to ask, since without a history no later listing would show such a job.
    fn has_dropped(_id: &str) -> Result<bool> {
        Ok(false)
    }

    fn shell(launch: &Launch) -> ShellParts;

    /// The id in what `qsub` has printed.
    fn id_in(printed: &str) -> Option<String>;

    fn element_id(array: &str, slot: u64) -> String;

    /// The id of the array that this is an element of.
    fn array_of(id: &str) -> Option<String>;

    fn max_slots() -> Result<u64>;

    /// What the scheduler says of a submission with these arguments, without queueing it.
    fn check(arguments: &[String], settings: &Settings) -> Result<String>;

    /// An owner's live jobs, and what is kept of these, in a fixed number of calls.
    fn list(owner: u32, ids: &[&str]) -> Result<Listing>;

    /// True if a listing shows a job that its node could not start. One that is gone without a log was then deleted.
    fn shows_failed_starts() -> bool;

    /// This user's jobs and arrays that have this name.
    fn named(name: &str) -> Result<Vec<String>>;

    fn can_control(control: &Control, is_one_element: bool) -> bool;

    /// Applies a cancel, a hold, a release or a signal.
    fn control(ids: &[String], control: &Control) -> Result<()>;

    fn set_limit(ids: &[String], limit: Duration) -> Result<()>;

    fn examine(settings: &Settings) -> Result<Vec<Finding>>;

    fn id(id: String) -> SchedulerId {
        SchedulerId { id, cluster: None }
    }
}
