//! What an ELF file tells the dynamic loader about its libraries, and where in the file it does so.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::{Path, PathBuf},
};

use elf::{
    ElfStream, abi,
    dynamic::{Dyn, DynamicTable},
    endian::NativeEndian,
};

use super::source::Patch;

/// The size of a tag and of a value in the dynamic section of a file that this process can load.
const WORD: u64 = size_of::<usize>() as u64;
/// A longer string is taken for damage.
const MAX_STRING_BYTES: usize = 1 << 20;
/// The offsets of `vn_file` and `vn_next` in a version requirement.
const REQUIRED_FILE: u64 = 4;
const NEXT_REQUIREMENT: u64 = 12;
const ORIGIN: [&[u8]; 2] = [b"$ORIGIN", b"${ORIGIN}"];

#[derive(Default)]
pub(super) struct Dynamic {
    pub soname: Option<OsString>,
    pub needed: Vec<Needed>,
    /// The old kind of search path, which outranks `LD_LIBRARY_PATH`. A `runpath` voids it.
    pub rpath: Vec<SearchEntry>,
    pub runpath: Vec<SearchEntry>,
}

/// A library that the file needs.
#[derive(Clone)]
pub(super) struct Needed {
    pub name: OsString,
    /// The offset of each number that points at the name, that number, and its size in bytes.
    pointers: Vec<(u64, u64, u64)>,
}

/// One directory of a search path.
pub(super) struct SearchEntry {
    pub text: OsString,
    offset: u64,
}

impl Dynamic {
    /// It is `None` for a file that is static, damaged or no ELF file.
    pub fn read(file: &File) -> Option<Self> {
        let mut elf = ElfStream::<NativeEndian, _>::open_stream(file).ok()?;
        let (class, segments) = (elf.ehdr.class, elf.segments().clone());
        let table = segments.iter().find(|segment| segment.p_type == abi::PT_DYNAMIC)?;
        let entries = DynamicTable::new(NativeEndian, class, elf.segment_data(table).ok()?);
        let entries: Vec<Dyn> = entries.iter().take_while(|it| it.d_tag != abi::DT_NULL).collect();
        let value = |tag| entries.iter().rfind(|entry| entry.d_tag == tag).map(Dyn::d_val);
        let offset_of = |address: u64| {
            segments.iter().filter(|segment| segment.p_type == abi::PT_LOAD).find_map(|segment| {
                let within = address.checked_sub(segment.p_vaddr)?;
                segment.p_offset.checked_add(within).filter(|_| within < segment.p_filesz)
            })
        };
        let strings = offset_of(value(abi::DT_STRTAB)?)?;
        let string = |index: u64| string_at(file, strings.checked_add(index)?);
        let search_path = |tag| match value(tag) {
            Some(index) => Some(split(&string(index)?, strings + index)),
            None => Some(Vec::new()),
        };

        let mut needed = Vec::new();
        for (number, entry) in (0..).zip(&entries).filter(|(_, it)| it.d_tag == abi::DT_NEEDED) {
            let pointer = (table.p_offset + (2 * number + 1) * WORD, entry.d_val(), WORD);
            needed.push(Needed { name: string(entry.d_val())?, pointers: vec![pointer] });
        }
        // The loader also matches the symbol versions that the file requires to a library by its name.
        let mut requirement = value(abi::DT_VERNEED).and_then(offset_of);
        while let Some(start) = requirement {
            let at = start.checked_add(REQUIRED_FILE)?;
            let (index, next) = (u32_at(file, at)?, u32_at(file, start + NEXT_REQUIREMENT)?);
            let name = string(index)?;
            if let Some(library) = needed.iter_mut().find(|library| library.name == name) {
                library.pointers.push((at, index, 4));
            }
            requirement = start.checked_add(next).filter(|_| next > 0);
        }
        let runpath = search_path(abi::DT_RUNPATH)?;
        let rpath = if runpath.is_empty() { search_path(abi::DT_RPATH)? } else { Vec::new() };
        Some(Self { soname: value(abi::DT_SONAME).and_then(string), needed, rpath, runpath })
    }

    /// Patches that zero every byte that another patch from this module could change.
    pub fn blanks(&self) -> Vec<Patch> {
        let pointers = self.needed.iter().flat_map(|library| &library.pointers);
        let pointers = pointers.map(|(at, _, size)| (*at, vec![0; *size as usize]));
        pointers.chain(self.rpath.iter().map(|it| (it.offset, vec![0; it.text.len()]))).collect()
    }
}

impl Needed {
    /// The loader opens a name with a slash as it stands, and searches for any other.
    pub fn is_path(&self) -> bool {
        self.name.as_bytes().contains(&b'/')
    }

    pub fn base_name(&self) -> &OsStr {
        let last = self.name.as_bytes().rsplit(|byte| *byte == b'/').next();
        OsStr::from_bytes(last.unwrap_or_default())
    }

    /// Patches that make the file need the library by its base name.
    pub fn shorten(&self) -> impl Iterator<Item = Patch> {
        let skipped = (self.name.len() - self.base_name().len()) as u64;
        self.pointers.iter().map(move |&(at, index, size)| match size {
            4 => (at, ((index + skipped) as u32).to_ne_bytes().into()),
            _ => (at, (index + skipped).to_ne_bytes().into()),
        })
    }
}

impl SearchEntry {
    /// A patch that makes the entry lead nowhere, unless it is empty.
    ///
    /// Only its start changes, since a linker may use the end of one string as another.
    pub fn disable(&self) -> Option<Patch> {
        let start: Vec<u8> = b"/\x01".iter().copied().take(self.text.len()).collect();
        (!start.is_empty()).then_some((self.offset, start))
    }
}

/// The rest of a path that starts with `$ORIGIN`.
pub(super) fn after_origin(text: &OsStr) -> Option<&OsStr> {
    ORIGIN.iter().find_map(|word| text.as_bytes().strip_prefix(*word)).map(OsStr::from_bytes)
}

/// The path that `text` stands for in a file whose directory is `origin`.
pub(super) fn expand(text: &OsStr, origin: &Path) -> PathBuf {
    match after_origin(text) {
        Some(rest) => OsString::from_iter([origin.as_os_str(), rest]).into(),
        None if text.is_empty() => ".".into(),
        None => text.into(),
    }
}

fn split(path: &OsStr, mut offset: u64) -> Vec<SearchEntry> {
    let entry = |text: &[u8]| {
        let entry = SearchEntry { text: OsStr::from_bytes(text).into(), offset };
        offset += text.len() as u64 + 1;
        entry
    };
    let entries = path.as_bytes().split(|byte| *byte == b':');
    entries.filter(|_| !path.is_empty()).map(entry).collect()
}

fn string_at(file: &File, offset: u64) -> Option<OsString> {
    let (mut bytes, mut chunk) = (Vec::new(), [0; 256]);
    while bytes.len() < MAX_STRING_BYTES {
        let at = offset.checked_add(bytes.len() as u64)?;
        let read = file.read_at(&mut chunk, at).ok().filter(|read| *read > 0)?;
        let end = chunk[..read].iter().position(|byte| *byte == 0);
        bytes.extend(&chunk[..end.unwrap_or(read)]);
        if end.is_some() {
            return Some(OsStr::from_bytes(&bytes).into());
        }
    }
    None
}

fn u32_at(file: &File, offset: u64) -> Option<u64> {
    let mut bytes = [0; 4];
    file.read_exact_at(&mut bytes, offset).ok().map(|()| u32::from_ne_bytes(bytes).into())
}

#[cfg(test)]
mod tests {
    use std::{fs, io::Write};

    use super::*;

    #[test]
    fn a_damaged_file_is_read_or_refused_without_a_panic() {
        let whole = fs::read("/bin/sh").unwrap();
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&whole).unwrap();
        let table = Dynamic::read(&file).unwrap().needed[0].pointers[0].0 as usize;
        // The headers, the strings and the version requirements are at the start of the file.
        for at in (0..8192).chain(table..table + 512).step_by(4) {
            let Some(original) = whole.get(at..at + 8) else { continue };
            file.write_all_at(&[0xff; 8], at as u64).unwrap();
            let dynamic = Dynamic::read(&file).unwrap_or_default();
            dynamic.blanks();
            dynamic.needed.iter().flat_map(Needed::shorten).for_each(drop);
            file.write_all_at(original, at as u64).unwrap();
        }
    }
}
