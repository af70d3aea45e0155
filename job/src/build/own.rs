//! Which libraries are the program's own: those that move with it, or are rebuilt with it.
//!
//! Any other is installed. It stays where it is, since it may need the files around it, and a node
//! may have its own version.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use super::{
    dynamic::{after_origin, expand},
    loaded::Object,
};

/// The directories that hold the program's own libraries.
pub(super) struct OwnPlaces {
    /// The program's directory and its project, with all that is under them.
    trees: Vec<PathBuf>,
    /// The directories that the program or an own library names by `$ORIGIN`.
    relative: BTreeSet<PathBuf>,
}

impl OwnPlaces {
    /// The places of the program that is first in `objects`, and the indices of it and its own libraries.
    pub fn find(objects: &[Object]) -> (Self, BTreeSet<usize>) {
        let home = objects.first().map(|program| &*program.origin);
        let trees = home.into_iter().chain(home.and_then(project_of));
        // In a container either may be the root, which holds every library.
        let trees = trees.filter(|dir| dir.parent().is_some()).map(Into::into).collect();
        let mut places = Self { trees, relative: BTreeSet::new() };
        let is_inside = |(index, object): &(usize, &Object)| {
            let mut dirs = object.path.parent().into_iter().chain([&*object.origin]);
            *index == 0 || !object.is_system && dirs.any(|dir| places.contains(dir))
        };
        let mut unvisited: Vec<usize> =
            objects.iter().enumerate().filter(is_inside).map(|(index, _)| index).collect();
        let mut own = BTreeSet::new();
        while let Some(index) = unvisited.pop() {
            if objects[index].is_system || !own.insert(index) {
                continue;
            }
            places.relative.extend(relative_dirs(&objects[index]));
            let is_beside = |at: &usize| places.relative.contains(&objects[*at].origin);
            unvisited.extend((0..objects.len()).filter(is_beside));
            // A library that would lead a job back to the original has to be patched, and so copied.
            unvisited.extend(&objects[index].pinned_by);
        }
        (places, own)
    }

    /// `dir` must have no links in it.
    pub fn contains(&self, dir: &Path) -> bool {
        let is_top = |dir: &Path| self.trees.iter().any(|it| it == dir) || is_build_folder(dir);
        let top = dir.ancestors().position(is_top);
        self.relative.contains(dir)
            || top.is_some_and(|depth| !dir.ancestors().take(depth).any(is_environment))
    }
}

fn relative_dirs(object: &Object) -> impl Iterator<Item = PathBuf> {
    let entries = object.dynamic.rpath.iter().chain(&object.dynamic.runpath);
    let paths = object.dynamic.needed.iter().filter_map(|it| Path::new(&it.name).parent());
    let texts = entries.map(|entry| &*entry.text).chain(paths.map(Path::as_os_str));
    let texts = texts.filter(|text| after_origin(text).is_some());
    texts.filter_map(|text| fs::canonicalize(expand(text, &object.origin)).ok())
}

/// The cargo project that holds the build folder that holds `dir`.
fn project_of(dir: &Path) -> Option<&Path> {
    let above = dir.ancestors().skip_while(|dir| !is_build_folder(dir));
    above.skip(1).find(|dir| dir.join("Cargo.toml").exists())
}

/// Other tools write `CACHEDIR.TAG` too, and cargo leaves it out of a directory that was there before.
fn is_build_folder(dir: &Path) -> bool {
    fs::read_to_string(dir.join("CACHEDIR.TAG")).is_ok_and(|tag| tag.contains("cargo"))
        || dir.join(".rustc_info.json").exists()
}

/// Whether it is the top of a Python or conda environment.
fn is_environment(dir: &Path) -> bool {
    ["pyvenv.cfg", "conda-meta"].iter().any(|name| dir.join(name).exists())
}
