//! Making the copies of a program and its own libraries find each other, and not the originals.
//!
//! The launcher puts the copies first in `LD_LIBRARY_PATH`. Two things outrank that, and are patched:
//! a library that is needed by its path, and a `DT_RPATH`. A patched file needs no further patch, so a
//! snapshot's own snapshot is itself.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    fs,
    path::PathBuf,
};

use sendoff_store::{Result, bail, err, snapshots};

use super::{
    dynamic::{after_origin, expand},
    loaded::Object,
    own::OwnPlaces,
    source::{Patch, Source},
};

/// What the snapshot of a program with libraries of its own is made from.
pub(super) struct Sources {
    pub program: Source,
    /// By the names that they are needed by.
    pub libraries: BTreeMap<OsString, Library>,
    /// The directories that were taken out of an rpath. They are searched after the copies, since
    /// they may hold other libraries too.
    pub searched: Vec<PathBuf>,
}

pub(super) enum Library {
    Copy(Source),
    /// A second name of a library, which has to be one file to be loaded once.
    SameAs(OsString),
}

impl Sources {
    /// It is `None` for a program without libraries of its own.
    pub fn of(objects: Vec<Object>) -> Result<Option<Self>> {
        let (places, own) = OwnPlaces::find(&objects);
        if own.len() < 2 {
            return Ok(None);
        }
        // A snapshot's rpaths are already patched, so its links say what they were.
        let link = |number| fs::read_link(objects[0].origin.join(snapshots::search_link(number)));
        let searched = (0..).map_while(|number| link(number).ok()).collect();
        let mut patcher = Patcher { objects: &objects, own: &own, places, searched };
        let patches =
            own.iter().map(|index| patcher.patches(*index)).collect::<Result<Vec<_>>>()?;
        let searched = patcher.searched;

        let objects = objects.into_iter().enumerate().filter(|(index, _)| own.contains(index));
        let (mut program, mut libraries) = (None, BTreeMap::new());
        for ((_, object), patches) in objects.zip(patches) {
            let mut source = object.source?;
            source.patches = patches;
            let mut names = object.names.into_iter();
            let Some(first) = names.next() else {
                program = Some(source);
                continue;
            };
            let others = names.map(|name| (name, Library::SameAs(first.clone())));
            for (name, library) in others.chain([(first.clone(), Library::Copy(source))]) {
                if libraries.insert(name.clone(), library).is_some() {
                    bail!(
                        "this program has two libraries named {name:?}, of which one is {}, and a job \
                         finds its copies by name; rename one, or give it a SONAME of its own",
                        object.path.display()
                    );
                }
            }
        }
        Ok(program.map(|program| Self { program, libraries, searched }))
    }
}

struct Patcher<'a> {
    objects: &'a [Object],
    own: &'a BTreeSet<usize>,
    places: OwnPlaces,
    searched: Vec<PathBuf>,
}

impl Patcher<'_> {
    fn patches(&mut self, index: usize) -> Result<Vec<Patch>> {
        let (object, mut patches) = (&self.objects[index], Vec::new());
        let libraries = || self.own.iter().map(|at| &self.objects[*at]);
        let names = || libraries().flat_map(|library| &library.names);
        for needed in object.dynamic.needed.iter().filter(|needed| needed.is_path()) {
            let is_it = |library: &Object| {
                library.pinned_by.contains(&index) && library.names.contains(needed.base_name())
            };
            if libraries().any(is_it) {
                patches.extend(needed.shorten());
            }
        }
        for entry in &object.dynamic.rpath {
            // From a copy's directory it would lead to some place that nobody meant.
            if after_origin(&entry.text).is_some() {
                patches.extend(entry.disable());
                continue;
            }
            let Ok(dir) = fs::canonicalize(expand(&entry.text, &object.origin)) else { continue };
            let has_one = names().any(|name| dir.join(name).exists());
            // A later build may put a library in any of the program's own directories.
            if !has_one && (entry.text.is_empty() || !self.places.contains(&dir)) {
                continue;
            }
            patches.push(entry.disable().ok_or_else(|| {
                err!(
                    "the rpath of {} has an empty entry, so a job would load the libraries in its \
                     working directory, and not their copies; link it without that entry",
                    object.path.display()
                )
            })?);
            if !self.searched.contains(&dir) {
                self.searched.push(dir);
            }
        }
        Ok(patches)
    }
}
