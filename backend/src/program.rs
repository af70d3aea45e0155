//! Starting a build of the user's program in one of sendoff's roles.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The argument that comes before a role's name. Children do not inherit arguments.
pub const ROLE_MARKER: &str = "sendoff-role";

/// The first word of the local queue's roles, and the second words of its detached processes. Any
/// build may have to start or recognise another build's, so these never change.
pub const LOCAL_ROLE: &str = "local";
pub(crate) const MONITOR_ROLE: &str = "shepherd";
pub(crate) const ALARM_ROLE: &str = "alarm";

/// A program that calls `init`, and what it takes to get there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    pub path: PathBuf,
    /// Under libtest, the arguments that select the test.
    pub args: Vec<String>,
    /// In merged doctests, the variable that selects the doctest. A job's environment has it.
    pub env: Vec<(String, String)>,
}

impl Program {
    /// The whole command line for a role. No word of `role` may start with `-`, or libtest refuses it.
    pub fn argv(&self, role: &[&str]) -> Vec<String> {
        let mut argv = vec![self.path.to_string_lossy().into_owned()];
        argv.extend(self.args.iter().cloned());
        argv.push(ROLE_MARKER.to_owned());
        argv.extend(role.iter().map(|word| word.to_string()));
        argv
    }
}
