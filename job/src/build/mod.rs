//! This program: which build it is, how to start it again, and its snapshot.
//!
//! A snapshot also holds the program's own shared libraries. `loaded` finds the libraries, `own`
//! chooses among them, `patch` makes the copies find each other, and `snapshot` names and writes them.

#![allow(
    clippy::disallowed_methods,
    reason = "it reads only /proc, and what this process has loaded"
)]

mod dynamic;
mod identity;
mod loaded;
mod memory;
mod own;
mod patch;
mod snapshot;
mod source;
mod way_in;

use sendoff_backend::{BackendKind, Program, ROLE_MARKER};
use sendoff_store::{Folder, Result};

pub use identity::identity;
pub use memory::owns;
pub use snapshot::{Content, Part, Snapshot};
pub use way_in::{check_init, way_in};

/// Notes that `init` was called, and opens the program's own libraries before a rebuild replaces them.
pub fn note_way_in() {
    way_in::note();
    // A process in a role runs a snapshot, which never changes.
    if !std::env::args_os().any(|word| word == ROLE_MARKER) {
        // An error is kept, and refuses the first submission.
        let _ = snapshot::sources();
    }
}

/// The snapshot of this build in `folder`, whether or not it has been written.
pub fn program(folder: &Folder) -> Result<Program> {
    let path = folder.snapshots().join(&Snapshot::get()?.name);
    Ok(Program { path, args: way_in()?, env: way_in::variables() })
}

/// This program, by a path that holds while this process lives.
pub fn this_program() -> Result<Program> {
    let path = format!("/proc/{}/exe", std::process::id()).into();
    Ok(Program { path, args: way_in()?, env: way_in::variables() })
}

/// Writes the snapshot, unless it is there or the job runs in this process.
pub fn snapshot(folder: &Folder, backend: BackendKind) -> Result<()> {
    if backend == BackendKind::Inline {
        return Ok(());
    }
    Snapshot::get()?.keep(folder)
}

/// The names of the shared libraries that the snapshot holds.
pub fn libraries() -> Result<Vec<String>> {
    let names = snapshot::sources()?.into_iter().flat_map(|sources| sources.libraries.keys());
    Ok(names.map(|name| name.to_string_lossy().into_owned()).collect())
}
