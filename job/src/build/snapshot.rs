//! The files of this build's snapshot, and its name. `sendoff_store::snapshots` gives their layout.

use std::{
    io::{self, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use sendoff_store::{
    Folder, IoContext, Result, error,
    snapshots::{self, DIR_SUFFIX, LIBRARIES, PROGRAM},
};

use super::{
    loaded,
    patch::{Library, Sources},
    source::Source,
};

/// gc may take a snapshot's directory while it is being written, but not again and again.
const MAX_WRITES: usize = 4;

/// This build's snapshot, whether or not any folder has it.
pub struct Snapshot {
    pub name: String,
    /// In the order of writing. The last is the file that a job starts.
    pub parts: Vec<Part>,
}

pub struct Part {
    /// Relative to the directory of all snapshots.
    pub path: PathBuf,
    pub content: Content,
}

pub enum Content {
    /// The program as it is, which is the whole of most snapshots.
    Program,
    Copy(&'static Source),
    Script(String),
    Link(PathBuf),
}

/// The program and its own libraries, if it has any. They are held open from the first call.
pub(super) fn sources() -> Result<Option<&'static Sources>> {
    static SOURCES: LazyLock<Result<Option<Sources>>> =
        LazyLock::new(|| Sources::of(loaded::objects()?));
    SOURCES.as_ref().map(Option::as_ref).map_err(Clone::clone)
}

impl Snapshot {
    pub fn get() -> Result<&'static Self> {
        static SNAPSHOT: LazyLock<Result<Snapshot>> = LazyLock::new(|| {
            sources()?.map_or_else(Snapshot::single_file, Snapshot::with_libraries)
        });
        SNAPSHOT.as_ref().map_err(Clone::clone)
    }

    fn single_file() -> Result<Self> {
        let name = snapshots::name(&Source::program()?.hash()?);
        Ok(Self { parts: vec![Part { path: (&name).into(), content: Content::Program }], name })
    }

    fn with_libraries(sources: &'static Sources) -> Result<Self> {
        let mut files = vec![(PathBuf::from(PROGRAM), Content::Copy(&sources.program))];
        files.extend(sources.libraries.iter().map(|(name, library)| {
            let content = match library {
                Library::Copy(source) => Content::Copy(source),
                Library::SameAs(other) => Content::Link(other.into()),
            };
            (Path::new(LIBRARIES).join(name), content)
        }));
        let links: Vec<String> = (0..sources.searched.len()).map(snapshots::search_link).collect();
        let targets = sources.searched.iter().cloned().map(Content::Link);
        files.extend(links.iter().map(PathBuf::from).zip(targets));
        let launcher = launcher(&links);

        let mut hasher = blake3::Hasher::new();
        hasher.update(blake3::hash(launcher.as_bytes()).as_bytes());
        for (path, content) in &files {
            hasher.update(path.as_os_str().as_bytes()).update(b"\0");
            hasher.update(content.hash()?.as_bytes());
        }
        let name = snapshots::name(&hasher.finalize());
        let dir = snapshots::dir_of(Path::new(&name));
        let parts = files.into_iter().map(|(path, content)| Part { path: dir.join(path), content });
        let launcher = Part { path: (&name).into(), content: Content::Script(launcher) };
        Ok(Self { parts: parts.chain([launcher]).collect(), name })
    }

    /// Writes the parts that `folder` lacks.
    pub(super) fn keep(&self, folder: &Folder) -> Result<()> {
        let is_missing = |cause: &io::Error| {
            matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle)
        };
        let write = || self.parts.iter().try_for_each(|part| part.keep(folder));
        for _ in 1..MAX_WRITES {
            match write() {
                Err(error) if error::io_cause(&error).is_some_and(is_missing) => {}
                written => return written,
            }
        }
        write()
    }
}

/// The script that starts the program with its libraries' copies, and then `links`, searched first.
///
/// The loader expands `$ORIGIN` itself. So the folder's path may hold a colon, and a program that the
/// job starts finds nothing there.
fn launcher(links: &[String]) -> String {
    // dash drops the variables whose names it cannot use, such as an exported `module` function.
    // With -p, bash passes them on and runs no start-up file.
    let shell = if Path::new("/bin/bash").exists() { "/bin/bash -p" } else { "/bin/sh" };
    let dirs = [LIBRARIES].into_iter().chain(links.iter().map(String::as_str));
    let dirs = dirs.map(|dir| format!("$ORIGIN/{dir}")).collect::<Vec<_>>().join(":");
    format!(
        r#"#!{shell}
case $LD_LIBRARY_PATH: in
'{dirs}':*) ;;
*) export LD_LIBRARY_PATH='{dirs}'"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}" ;;
esac
exec "$0{DIR_SUFFIX}/{PROGRAM}" "$@"
"#
    )
}

impl Part {
    fn keep(&self, folder: &Folder) -> Result<()> {
        let path = folder.snapshots().join(&self.path);
        match &self.content {
            // The kernel copies a whole file much faster.
            Content::Program => folder
                .keep_snapshot(&self.path.to_string_lossy(), &Source::program()?.file)
                .map(drop),
            Content::Link(target) => snapshots::keep_link(&path, target),
            content => snapshots::keep_file(&path, content.length()?, |file| {
                content.write_to(file)?.doing("write", &path)
            }),
        }
    }
}

impl Content {
    /// How many bytes `write_to` writes.
    pub fn length(&self) -> Result<u64> {
        Ok(match self {
            Self::Program => Source::program()?.length,
            Self::Copy(source) => source.length,
            Self::Script(text) => text.len() as u64,
            Self::Link(target) => target.as_os_str().len() as u64,
        })
    }

    /// Writes a file's bytes, or a link's target. The inner error is that of `to`.
    pub fn write_to(&self, mut to: impl Write) -> Result<io::Result<()>> {
        match self {
            Self::Program => Source::program()?.write_to(to),
            Self::Copy(source) => source.write_to(to),
            Self::Script(text) => Ok(to.write_all(text.as_bytes())),
            Self::Link(target) => Ok(to.write_all(target.as_os_str().as_bytes())),
        }
    }

    fn hash(&self) -> Result<blake3::Hash> {
        let mut hasher = blake3::Hasher::new();
        // Writing to a hasher cannot fail.
        let _ = self.write_to(&mut hasher)?;
        Ok(hasher.finalize())
    }
}
