//! Which of a job's paths stand for their copies, where the option `snapshot` has made some.

use std::path::{Path, PathBuf};

/// Where `path`, which is absolute, is in the folder of the copies, if one of `originals` holds it.
pub fn place_of(path: &Path, originals: &[PathBuf]) -> Option<PathBuf> {
    let path: PathBuf = path.components().collect();
    let place = |original: &PathBuf| {
        let inside = path.strip_prefix(original).ok()?;
        Some(Path::new(original.file_name()?).join(inside).components().collect())
    };
    originals.iter().find_map(place)
}
