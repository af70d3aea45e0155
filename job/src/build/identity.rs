//! Telling this build from all others.

use std::{fs::File, sync::LazyLock};

use elf::{ElfStream, abi::PT_NOTE, endian::AnyEndian, note::Note};
use sendoff_store::Result;

use super::{dynamic::Dynamic, source::Source};

/// Tells this build from all others. The build id spares a thousand jobs from hashing the program.
pub fn identity() -> Result<[u8; 32]> {
    static IDENTITY: LazyLock<Result<blake3::Hash>> = LazyLock::new(|| {
        let mut program = Source::program()?;
        if let Some(id) = gnu_build_id(&program.file) {
            return Ok(id);
        }
        // A snapshot may differ from its original in how it finds libraries, so that is left out.
        program.patches = Dynamic::read(&program.file).unwrap_or_default().blanks();
        program.hash()
    });
    IDENTITY.clone().map(Into::into)
}

fn gnu_build_id(program: &File) -> Option<blake3::Hash> {
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(program).ok()?;
    let segments: Vec<_> =
        elf.segments().iter().filter(|segment| segment.p_type == PT_NOTE).copied().collect();
    segments.iter().find_map(|segment| {
        elf.segment_data_as_notes(segment).ok()?.find_map(|note| match note {
            Note::GnuBuildId(id) => Some(blake3::hash(id.0)),
            _ => None,
        })
    })
}
