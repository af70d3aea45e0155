//! A pool's own folder, `pools/ID`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{Folder, Unit, id};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PoolDir(PathBuf);

impl PoolDir {
    /// Names the folder of a new pool. It is made when the secret is written.
    pub fn generate(folder: &Folder) -> Self {
        Self(folder.root().join(format!("pools/{}", id::generate())))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn secret(&self) -> PathBuf {
        self.0.join("secret")
    }

    /// The folder in which one call keeps its checkpoints and files.
    pub fn call(&self, number: u64) -> Unit {
        Unit::at(self.0.join(format!("calls/{number}")))
    }

    /// Removes the secret, and the folder too unless calls have left files in it.
    pub fn close(&self) {
        let _ = fs::remove_file(self.secret()).and_then(|()| fs::remove_dir(&self.0));
    }
}
