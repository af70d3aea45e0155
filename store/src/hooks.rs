//! The folder in which the ranks of one attempt hand on variables, and wait for each other's hooks.

use std::path::PathBuf;

use crate::{Result, files};

pub struct HooksDir(pub(crate) PathBuf);

impl HooksDir {
    /// What the prolog of a `node` or a `rank` with this number hands on.
    pub fn variables(&self, scope: &str, number: u32) -> PathBuf {
        self.0.join(format!("env.{scope}.{number}"))
    }

    /// Tells the other ranks that this one has reached `stage`.
    pub fn mark(&self, stage: &str, node: u32, rank: u32) -> Result<()> {
        files::touch(&self.0.join(format!("{stage}.{node}.{rank}")))
    }

    /// How many ranks have reached `stage`: on this node, and in all.
    pub fn count(&self, stage: &str, node: u32) -> Result<(u32, u32)> {
        let names = files::list(&self.0)?;
        let count = |prefix: String| names.iter().filter(|name| name.starts_with(&prefix)).count();
        Ok((count(format!("{stage}.{node}.")) as u32, count(format!("{stage}.")) as u32))
    }
}
