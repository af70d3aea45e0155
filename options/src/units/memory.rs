//! Amounts of memory.
#![warn(missing_docs)]

use std::{fmt, str::FromStr};

use sendoff_store::{Error, Result, err};

use super::number::{is_digits, scale, split_number};

const MIB: u64 = 1 << 20;
const UNITS: [(&str, u64); 6] =
    [("P", 1 << 50), ("T", 1 << 40), ("G", 1 << 30), ("M", MIB), ("K", 1 << 10), ("B", 1)];

/// An amount of memory.
///
/// It parses from text such as `7G`, `512M`, `1.5GB` or `2GiB`. As in Slurm, a bare number is MiB
/// and every unit is binary, so `1G`, `1GB` and `1GiB` are all 1024 MiB. A scheduler is sent the
/// amount rounded up to whole MiB.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Memory(u64);

impl Memory {
    /// That many bytes.
    pub const fn bytes(bytes: u64) -> Self {
        Self(bytes)
    }

    /// That many times 2<sup>20</sup> bytes.
    pub const fn mib(mib: u64) -> Self {
        Self(mib.saturating_mul(MIB))
    }

    /// That many times 2<sup>30</sup> bytes.
    pub const fn gib(gib: u64) -> Self {
        Self(gib.saturating_mul(1 << 30))
    }

    /// The amount in bytes.
    pub const fn as_bytes(self) -> u64 {
        self.0
    }
}

/// The amount in MiB. It is rounded up, since a scheduler may take 0 for the whole node.
pub const fn whole_mib(memory: Memory) -> u64 {
    memory.0.div_ceil(MIB)
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exact =
            UNITS.into_iter().find(|&(_, unit)| self.0 >= unit && self.0.is_multiple_of(unit));
        let (name, unit) = exact.unwrap_or(("B", 1));
        f.pad(&format!("{}{name}", self.0 / unit))
    }
}

impl FromStr for Memory {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |why: &str| err!("{text:?} is not an amount of memory: {why}");
        let (number, name) = split_number(text.trim());
        let name = name.trim_start().to_ascii_uppercase();
        let unit =
            UNITS.into_iter().find_map(|(letter, unit)| match name.strip_prefix(letter)? {
                "" => Some(unit),
                "B" | "IB" if unit > 1 => Some(unit),
                _ => None,
            });
        let unit = unit.or((name.is_empty() && is_digits(number)).then_some(MIB));
        let bytes = unit.and_then(|unit| scale(number, unit));
        let bytes =
            bytes.ok_or_else(|| refuse("write a number and a unit, as in 512M, 7G or 1.5GB"))?;
        u64::try_from(bytes).map(Self).map_err(|_| refuse("it is too large; give a smaller one"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_slurm_reads_them() {
        for (text, mib) in [("7G", 7168), ("512", 512), ("1.5GB", 1536), ("2 gib", 2048), ("1K", 1)]
        {
            assert_eq!(whole_mib(text.parse().unwrap()), mib, "{text}");
        }
        for text in ["", "G", "1.5", "-1G", "1,5G", "7X", "1BB", "1G1M", "99999999999P"] {
            assert!(text.parse::<Memory>().is_err(), "{text}");
        }
    }

    #[test]
    fn every_amount_survives_text() {
        for memory in
            [Memory::bytes(0), Memory::bytes(1025), Memory::mib(1536), Memory::gib(u64::MAX)]
        {
            assert_eq!(memory.to_string().parse::<Memory>().unwrap(), memory);
        }
    }
}
