//! A short hash that is the same for equal values, in any build and whatever a map's or a set's order.

mod canonical;

use std::{
    fmt,
    io::{Read, Write},
    path::Path,
};

use serde::{Deserialize, Serialize};

use crate::{Codec, IoContext, Label, Result, Sealed, err, error, sealed};

/// Caches keep these, so how one is computed must never change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fingerprint([u8; 16]);

impl Fingerprint {
    pub fn of<T: Serialize + ?Sized>(value: &T) -> Result<Self> {
        let hash = canonical::hash(value)
            .map_err(|why| err!(Data, "cannot encode a {}: {why}", std::any::type_name::<T>()))?;
        Ok(Self::from_hash(hash))
    }

    pub fn of_bytes(bytes: &[u8]) -> Self {
        Self::from_hash(blake3::hash(bytes))
    }

    fn from_hash(hash: blake3::Hash) -> Self {
        Self(std::array::from_fn(|at| hash.as_bytes()[at]))
    }

    /// The fingerprint of this value followed by another.
    pub fn then(self, next: Self) -> Self {
        Self::of_bytes([self.0, next.0].as_flattened())
    }

    pub fn write_all(path: &Path, all: &[Self]) -> Result<()> {
        let write = |sink: &mut sealed::Sink| {
            all.iter().try_for_each(|one| sink.write_all(&one.0)).map_err(|why| why.to_string())
        };
        let label = Label { type_name: "fingerprints".into(), ..Label::of::<()>(Codec::default()) };
        sealed::pending(path, &label, write)?.replace()
    }

    /// Reads the `len` that [`write_all`](Self::write_all) has written.
    pub fn read_all(path: &Path, len: u64) -> Result<Vec<Self>> {
        let mut file = Sealed::open(path)?;
        if Some(file.bytes) != len.checked_mul(size_of::<Self>() as u64) {
            return Err(error::damaged(path, "its length does not fit the job's"));
        }
        let mut all = vec![Self::default(); len as usize];
        all.iter_mut().try_for_each(|one| file.body.read_exact(&mut one.0)).doing("read", path)?;
        Ok(all)
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

    use super::*;

    fn of(value: impl Serialize) -> Fingerprint {
        Fingerprint::of(&value).unwrap()
    }

    #[derive(Serialize)]
    struct Point {
        y: f64,
        x: u8,
    }

    #[derive(Serialize)]
    enum Shape {
        Dot,
        Ring,
        Line(u8),
        Arc(u8),
    }

    #[test]
    fn equal_values_match_whatever_their_order() {
        let entries = || (0..100).map(|key| (key.to_string(), HashSet::<u32>::from_iter(0..key)));
        let sorted = entries().map(|(key, set)| (key, BTreeSet::from_iter(set)));
        let expected = of([Some(BTreeMap::from_iter(sorted))]);
        for _ in 0..5 {
            assert_eq!(of(vec![Some(HashMap::<_, _>::from_iter(entries()))]), expected);
        }
        assert_eq!(of(Point { y: 0.5, x: 1 }), of(serde_json::json!({ "x": 1, "y": 0.5 })));
        assert_eq!((of(7_u8), of(f64::NAN)), (of(7_i64), of(-f64::NAN)));
    }

    #[test]
    fn different_values_differ() {
        let all = [
            of(()),
            of(None::<u8>),
            of(Some(None::<u8>)),
            of(0),
            of(0.0),
            of(-0.0),
            of(-1),
            of(u128::MAX),
            of(false),
            of(""),
            of([1, 2]),
            of([2, 1]),
            of(BTreeSet::from([1, 2])),
            of((vec![1], vec![2])),
            of((vec![1, 2], [0; 0])),
            of(("a", "bc")),
            of(("ab", "c")),
            of(BTreeMap::from([(1, 2), (3, 4)])),
            of(BTreeMap::from([(1, 4), (3, 2)])),
            of(Shape::Dot),
            of(Shape::Ring),
            of(Shape::Line(1)),
            of(Shape::Arc(1)),
            of(vec![1_u8; 100_000]),
            of(vec![1_u8; 100_001]),
        ];
        assert_eq!(HashSet::from(all).len(), all.len());
    }

    #[test]
    fn a_fingerprint_is_the_same_in_every_release() {
        let value =
            (Point { y: 0.5, x: 1 }, "text", [Shape::Dot, Shape::Arc(2)], Some(-3), 0.1_f32);
        assert_eq!(of(value).to_string(), "9f7e2fa7bb149437a570f8f1b8ff9219");
    }

    #[test]
    fn a_value_that_is_nested_too_deeply_is_refused() {
        let deep = (0..300).fold(serde_json::json!(0), |inner, _| vec![inner].into());
        assert!(Fingerprint::of(&deep).unwrap_err().to_string().contains("256 levels"));
    }
}
