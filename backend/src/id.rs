//! The id that a scheduler gives.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A scheduler's name for a job, an array's element or a whole array.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SchedulerId {
    pub id: String,
    /// The cluster, if the scheduler named one; for local jobs, the host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
}

impl fmt::Display for SchedulerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.id)
    }
}
