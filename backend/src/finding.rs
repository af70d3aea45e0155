//! What a check of the site found.
#![warn(missing_docs)]

use std::fmt;

use serde::{Deserialize, Serialize};

/// One result of `Executor::doctor`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// What was checked, as a lower-case word such as `scheduler`, `limits` or `probe`.
    pub check: String,
    /// How much it matters.
    pub severity: Severity,
    /// What was found.
    pub found: String,
    /// What to change. Every warning and problem has it.
    pub advice: Option<String>,
}

/// How much a [`Finding`] matters. In JSON and as text it is in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Severity {
    /// Nothing needs to change.
    Ok,
    /// Jobs run, but something may surprise you, or could not be checked.
    Warning,
    /// Jobs will not run, or their results will not come back.
    Problem,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

// The constructors are free functions so that they stay out of the public API.

/// Nothing needs to change.
pub fn ok(check: &str, found: impl Into<String>) -> Finding {
    Finding { check: check.into(), severity: Severity::Ok, found: found.into(), advice: None }
}

/// Something may surprise the user.
pub fn warning(check: &str, found: impl Into<String>, advice: impl Into<String>) -> Finding {
    Finding { severity: Severity::Warning, advice: Some(advice.into()), ..ok(check, found) }
}

/// Jobs will not work.
pub fn problem(check: &str, found: impl Into<String>, advice: impl Into<String>) -> Finding {
    Finding { severity: Severity::Problem, ..warning(check, found, advice) }
}
