//! Job ids.

use std::fmt;

/// Crockford's base 32, which has no letters that are mistaken for digits.
const ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
const TIME_LETTERS: usize = 6;
const LETTERS: usize = 10;

/// The id of a job or an array, such as `dcq3xk7m2a`, or of an array's item, such as `dcq3xk7m2a_17`.
///
/// It stays the same through requeues and restarts. It prints, parses, and serialises as text.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId {
    letters: [u8; LETTERS],
    item: Option<u64>,
}

impl JobId {
    /// The item's index, if this is the id of an item.
    pub fn index(&self) -> Option<u64> {
        self.item
    }

    /// The id without its index: that of the whole array.
    pub fn whole(&self) -> JobId {
        JobId { item: None, ..*self }
    }

    /// The id of this array's item `index`.
    pub fn item(&self, index: u64) -> JobId {
        JobId { item: Some(index), ..*self }
    }
}

/// A new id: the time in ticks of four seconds, so that ids sort by age, then 20 random bits.
pub fn generate() -> JobId {
    let ticks = jiff::Timestamp::now().as_second().unsigned_abs() / 4;
    // Not fastrand's global generator, which a program may have seeded.
    let random =
        std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::process::id());
    let random_bits = 5 * (LETTERS - TIME_LETTERS);
    let number = ticks << random_bits | random >> (64 - random_bits);
    let letters =
        std::array::from_fn(|i| ALPHABET[(number >> (5 * (LETTERS - 1 - i)) & 31) as usize]);
    JobId { letters, item: None }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letters = String::from_utf8_lossy(&self.letters);
        match self.item {
            Some(item) => f.pad(&format!("{letters}_{item}")),
            None => f.pad(&letters),
        }
    }
}

impl fmt::Debug for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// `JobId::from_str` is in `error.rs`, since an error can itself hold an id.
pub(crate) fn parse(text: &str) -> Result<JobId, String> {
    let parse = |text: &str| {
        let (letters, item) = match text.split_once('_') {
            Some((letters, item)) => (letters, Some(item.parse().ok()?)),
            None => (text, None),
        };
        let letters: [u8; LETTERS] = letters.as_bytes().try_into().ok()?;
        letters.iter().all(|letter| ALPHABET.contains(letter)).then_some(JobId { letters, item })
    };
    let forms = "an id looks like dcq3xk7m2a, or dcq3xk7m2a_17 for an item";
    parse(text.trim()).ok_or_else(|| format!("{text:?} is not a job id; {forms}"))
}

impl From<&JobId> for JobId {
    fn from(id: &JobId) -> Self {
        *id
    }
}

impl serde::Serialize for JobId {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for JobId {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_survive_text() {
        for id in [generate(), generate().item(17)] {
            assert_eq!(id.to_string().parse::<JobId>().unwrap(), id);
        }
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", "12345", "dcq3xk7m2a_", "dcq3xk7m2a_x", "../../etc/", "dcq3xk7mé"] {
            assert!(text.parse::<JobId>().is_err(), "{text}");
        }
    }
}
