//! The libraries that this program needs, and where the dynamic loader found each.
//!
//! The loader does not say which file it took for which name. So its search is repeated here, and
//! only a file that is in this process's memory counts as found.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{OsStr, OsString},
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use sendoff_store::Result;

use super::{
    dynamic::{Dynamic, Needed, SearchEntry, expand},
    memory::{self, Mapping},
    source::{Source, replaced},
};

/// The program, or a library in its `DT_NEEDED` closure.
pub(super) struct Object {
    /// Where its file is or was. Like `origin`, it has no links in it.
    pub path: PathBuf,
    /// The directory in which it was found, which is its `$ORIGIN`.
    pub origin: PathBuf,
    /// An error if the file that was loaded can no longer be read.
    pub source: Result<Source>,
    pub dynamic: Dynamic,
    pub is_system: bool,
    /// The base names by which it is needed.
    pub names: BTreeSet<OsString>,
    /// The objects that lead to it whatever `LD_LIBRARY_PATH` says: by its path, or by their rpath.
    pub pinned_by: BTreeSet<usize>,
    /// The object that needed it first.
    parent: Option<usize>,
}

/// The program, and then its libraries in the order of loading. There are none at all if the program
/// has only the system's libraries, which is learnt from `/proc` alone.
pub(super) fn objects() -> Result<Vec<Object>> {
    let mappings = memory::mappings()?;
    let Some(program) = memory::program_in(&mappings)? else { return Ok(Vec::new()) };
    let Some(loader) = memory::loader_in(&mappings)? else { return Ok(Vec::new()) };
    let paths = mappings.iter().filter(|it| it.may_be_library());
    let paths: BTreeSet<&Path> =
        paths.map(|it| &*it.path).filter(|it| *it != program.path).collect();
    let system = paths.iter().find(|path| is_libc(path)).and_then(|path| path.parent());
    let is_system =
        |path: &Path| path == loader.path || system.is_some_and(|dir| path.starts_with(dir));
    if paths.iter().all(|path| is_system(path)) {
        return Ok(Vec::new());
    }

    let opened: Vec<_> = paths.into_iter().map(|path| (path, Source::library(path))).collect();
    // A file that is still in its place after it was opened is the one that was loaded.
    let after = memory::mappings()?;
    let mapped = opened.into_iter().map(|(path, source)| {
        let is_in_place = |it: &Mapping| it.path == path && !it.is_deleted;
        let source = if after.iter().any(is_in_place) { source } else { Err(replaced(path)) };
        (path.to_owned(), Object { is_system: is_system(path), ..Object::new(path, source) })
    });
    let mut search = Search {
        objects: vec![Object::new(&program.path, Ok(Source::program()?))],
        unclaimed: mapped.collect(),
        known: BTreeMap::new(),
    };
    let mut next = 0;
    while let Some(object) = search.objects.get(next) {
        object.dynamic.needed.clone().iter().for_each(|needed| search.add(next, needed));
        next += 1;
    }
    Ok(search.objects)
}

/// Before glibc 2.34 the file had a name like `libc-2.28.so`.
fn is_libc(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    name.starts_with(b"libc.so") || name.starts_with(b"libc-2.")
}

impl Object {
    fn new(path: &Path, source: Result<Source>) -> Self {
        let dynamic = source.as_ref().ok().and_then(|source| Dynamic::read(&source.file));
        Self {
            path: path.to_owned(),
            origin: path.parent().unwrap_or(path).to_owned(),
            source,
            dynamic: dynamic.unwrap_or_default(),
            is_system: false,
            names: BTreeSet::new(),
            pinned_by: BTreeSet::new(),
            parent: None,
        }
    }

    /// Whether the loader would have taken it for this name, wherever it is now.
    fn answers_to(&self, name: &OsStr) -> bool {
        let own = self.path.file_name().unwrap_or_default();
        // The SONAME of a file that is gone cannot be read, but is usually the start of its name.
        let is_version = self.source.is_err() && own.as_bytes().starts_with(name.as_bytes());
        self.dynamic.soname.as_deref() == Some(name) || own == name || is_version
    }
}

/// A place where the loader looks for a library, and the object whose rpath makes it look there.
type Candidate = (PathBuf, Option<usize>);

struct Search {
    objects: Vec<Object>,
    /// The files in memory that no object has needed yet.
    unclaimed: BTreeMap<PathBuf, Object>,
    /// The object that stands for each name that has been needed.
    known: BTreeMap<PathBuf, usize>,
}

impl Search {
    fn add(&mut self, user: usize, needed: &Needed) {
        let name = expand(&needed.name, &self.objects[user].origin);
        let found = self.known.get(&name).copied().or_else(|| self.find(user, needed, &name));
        let Some(index) = found else { return };
        self.known.insert(name, index);
        self.objects[index].names.insert(needed.base_name().to_owned());
        self.objects[index].pinned_by.extend(needed.is_path().then_some(user));
    }

    fn find(&mut self, user: usize, needed: &Needed, name: &Path) -> Option<usize> {
        let mut candidates = match needed.is_path() {
            true => vec![(name.to_owned(), None)],
            false => self.candidates(user, name),
        };
        candidates.retain(|(path, _)| path.exists());
        let in_memory = || self.objects[1..].iter().chain(self.unclaimed.values());
        let searched = candidates.iter().find_map(|candidate| {
            let real = fs::canonicalize(&candidate.0).ok()?;
            in_memory().any(|object| object.path == real).then_some((real, Some(candidate)))
        });
        let (path, candidate) = searched.or_else(|| {
            // It came from the loader's cache, or something else has taken its place since.
            let named = in_memory().find(|object| object.answers_to(needed.base_name()));
            let path = named.map(|it| &it.path).or(candidates.first().map(|(path, _)| path))?;
            Some((path.clone(), candidates.first()))
        })?;
        if let Some(index) = self.objects.iter().position(|object| object.path == path) {
            return Some(index);
        }
        let object = self.unclaimed.remove(&path);
        let mut object = object.unwrap_or_else(|| Object::new(&path, Err(replaced(&path))));
        if let Some((found, pinned_by)) = candidate {
            let dir = found.parent().and_then(|dir| fs::canonicalize(dir).ok());
            object.origin = dir.unwrap_or(object.origin);
            object.pinned_by.extend(pinned_by);
        }
        self.objects.push(Object { parent: Some(user), ..object });
        Some(self.objects.len() - 1)
    }

    /// The order is that of ld.so(8), without the cache and the default directories.
    fn candidates(&self, user: usize, name: &Path) -> Vec<Candidate> {
        let within = |dir: &OsStr, of: usize| expand(dir, &self.objects[of].origin).join(name);
        let (runpath, mut candidates) = (&self.objects[user].dynamic.runpath, Vec::new());
        let users = std::iter::successors(Some(user), |at| self.objects[*at].parent);
        for at in users.filter(|_| runpath.is_empty()) {
            let candidate = |entry: &SearchEntry| (within(&entry.text, at), Some(at));
            candidates.extend(self.objects[at].dynamic.rpath.iter().map(candidate));
        }
        let variable = std::env::var_os("LD_LIBRARY_PATH").filter(|text| !text.is_empty());
        let dirs = variable.iter().flat_map(|text| text.as_bytes().split(|it| b":;".contains(it)));
        candidates.extend(dirs.map(|dir| (within(OsStr::from_bytes(dir), 0), None)));
        candidates.extend(runpath.iter().map(|entry| (within(&entry.text, user), None)));
        candidates
    }
}
