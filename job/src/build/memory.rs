//! Which files this process has in its memory.

use std::{
    ffi::OsStr,
    fs,
    ops::Range,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use sendoff_store::{IoContext, Result};

/// A line of `/proc/self/maps`.
pub(super) struct Mapping {
    pub range: Range<usize>,
    is_code: bool,
    /// The device and the inode.
    file: String,
    /// It has no links in it, and is not absolute unless a file is mapped.
    pub path: PathBuf,
    /// True if the file has been removed from `path`, which may now name another.
    pub is_deleted: bool,
}

impl Mapping {
    /// Whether it may be of a library. One that holds only data is known by its name.
    pub fn may_be_library(&self) -> bool {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        self.path.is_absolute() && (self.is_code || name.ends_with(".so") || name.contains(".so."))
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |byte| *byte == b' ');
        let mut field = || str::from_utf8(fields.next()?).ok();
        let (range, modes, _offset) = (field()?, field()?, field()?);
        let file = [field()?, field()?].join(" ");
        let (start, end) = range.split_once('-')?;
        let path = fields.next().unwrap_or_default().trim_ascii_start();
        let deleted = path.strip_suffix(b" (deleted)");
        Some(Self {
            range: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
            is_code: modes.contains('x'),
            file,
            path: OsStr::from_bytes(deleted.unwrap_or(path)).into(),
            is_deleted: deleted.is_some(),
        })
    }
}

pub(super) fn mappings() -> Result<Vec<Mapping>> {
    let path = Path::new("/proc/self/maps");
    let maps = fs::read(path).doing("read", path)?;
    Ok(maps.split(|byte| *byte == b'\n').filter_map(Mapping::parse).collect())
}

/// The mapping at which the kernel entered the program, which is always of the program's own file.
pub(super) fn program_in(mappings: &[Mapping]) -> Result<Option<&Mapping>> {
    mapping_at(nix::libc::AT_ENTRY as usize, mappings)
}

/// The first mapping of the dynamic loader. A static program has none.
pub(super) fn loader_in(mappings: &[Mapping]) -> Result<Option<&Mapping>> {
    mapping_at(nix::libc::AT_BASE as usize, mappings)
}

/// The mapping at the address that the auxiliary vector has under `key`.
fn mapping_at(key: usize, mappings: &[Mapping]) -> Result<Option<&Mapping>> {
    let path = Path::new("/proc/self/auxv");
    let bytes = fs::read(path).doing("read", path)?;
    let words: Vec<usize> = bytes.as_chunks().0.iter().copied().map(usize::from_ne_bytes).collect();
    let entry = words.as_chunks().0.iter().find(|[found, _]| *found == key);
    Ok(entry.and_then(|[_, address]| mappings.iter().find(|it| it.range.contains(address))))
}

/// Whether an address is in the program's own file, and not in a shared library.
pub fn owns(address: usize) -> Result<bool> {
    static MAPPED: LazyLock<Result<Vec<Range<usize>>>> = LazyLock::new(|| {
        let mappings = mappings()?;
        let own = program_in(&mappings)?.map(|mapping| &mapping.file);
        let own = mappings.iter().filter(|mapping| Some(&mapping.file) == own);
        Ok(own.map(|mapping| mapping.range.clone()).collect())
    });
    Ok(MAPPED.as_ref().map_err(Clone::clone)?.iter().any(|range| range.contains(&address)))
}
