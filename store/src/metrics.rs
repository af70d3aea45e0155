//! A record of named numbers, which is a line of JSON in an item's file of metrics.

use std::{fmt, ops::Index, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use serde_json::Value;

use crate::json;

/// What one item may report in all. Its later records are left out.
pub const MAX_BYTES: u64 = 256 << 20;
/// The latest values are looked for in this much of the file's end, so no record may be longer.
pub const MAX_RECORD_BYTES: usize = 64 << 10;

/// Named numbers, as one call of `Context::report` gave them.
///
/// In JSON it is an object, in which a number that is not finite is `"NaN"`, `"Infinity"` or
/// `"-Infinity"`. Indexing it by a name that it lacks panics.
#[derive(Clone, Default)]
pub struct Metrics(Vec<(Arc<str>, f64)>);

/// NaN equals NaN here, so that the records of two diverged runs can be compared.
impl PartialEq for Metrics {
    fn eq(&self, other: &Self) -> bool {
        let is_same = |((name, ours), (other, theirs)): ((&str, f64), (&str, f64))| {
            name == other && (ours == theirs || ours.is_nan() && theirs.is_nan())
        };
        self.0.len() == other.0.len() && self.iter().zip(other.iter()).all(is_same)
    }
}

impl Metrics {
    /// The number that has this name.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.position(name).ok().map(|at| self.0[at].1)
    }

    /// Each name with its number, in the order of the names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, value)| (&**name, *value))
    }

    /// Whether it has no numbers.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn position(&self, name: &str) -> Result<usize, usize> {
        self.0.binary_search_by(|(own, _)| (**own).cmp(name))
    }

    fn set(&mut self, name: Arc<str>, value: f64) {
        match self.position(&name) {
            Ok(at) => self.0[at].1 = value,
            Err(at) => self.0.insert(at, (name, value)),
        }
    }

    fn add(&mut self, name: &str, value: &Value, others: &mut Vec<String>) {
        match (json::as_number(value), value) {
            (Some(number), _) => self.set(name.into(), number),
            (_, Value::Bool(is_true)) => self.set(name.into(), u8::from(*is_true).into()),
            (_, Value::Null) => {}
            (_, Value::Object(fields)) => {
                fields.iter().for_each(|(own, it)| self.add(&format!("{name}.{own}"), it, others));
            }
            _ => others.push(name.into()),
        }
    }
}

/// The numbers of an object or of a list of pairs, and the names of its other values.
pub fn from_value(value: &Value) -> Option<(Metrics, Vec<String>)> {
    let (mut record, mut others) = Default::default();
    let mut add = |name: &str, value: &Value| Metrics::add(&mut record, name, value, &mut others);
    match value {
        Value::Object(fields) => fields.iter().for_each(|(name, value)| add(name, value)),
        Value::Array(pairs) => {
            for pair in pairs {
                let [Value::String(name), value] = &pair.as_array()?[..] else { return None };
                add(name, value);
            }
        }
        _ => return None,
    }
    Some((record, others))
}

/// Each whole and sound line's record, after the offset at which the line begins.
pub fn records(text: &[u8]) -> impl Iterator<Item = (usize, Metrics)> {
    let (mut end, mut earlier) = (0, Metrics::default());
    text.split_inclusive(|byte| *byte == b'\n').filter_map(move |line| {
        end += line.len();
        let mut record: Metrics = serde_json::from_slice(line.strip_suffix(b"\n")?).ok()?;
        // Millions of records then share a few names.
        for (name, _) in &mut record.0 {
            match earlier.position(name) {
                Ok(at) => *name = earlier.0[at].0.clone(),
                Err(_) if earlier.0.len() < 1000 => earlier.set(name.clone(), 0.0),
                Err(_) => {}
            }
        }
        Some((end - line.len(), record))
    })
}

/// The last number under each name.
pub fn latest(text: &[u8]) -> Metrics {
    let mut latest = Metrics::default();
    records(text).flat_map(|(_, record)| record.0).for_each(|(name, it)| latest.set(name, it));
    latest
}

impl Index<&str> for Metrics {
    type Output = f64;

    fn index(&self, name: &str) -> &f64 {
        let at = self.position(name).unwrap_or_else(|_| panic!("{self:?} has no {name:?}"));
        &self.0[at].1
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl Serialize for Metrics {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        // A step is then read back as a whole number.
        let is_count = |value: f64| (value as u32 as f64).to_bits() == value.to_bits();
        let shown =
            |value| if is_count(value) { (value as u32).into() } else { json::number(value) };
        to.collect_map(self.0.iter().map(|(name, value)| (&**name, shown(*value))))
    }
}

impl<'de> Deserialize<'de> for Metrics {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let record = from_value(&Value::deserialize(from)?).map(|(record, _)| record);
        record.ok_or_else(|| D::Error::custom("it is no object of named numbers"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_record_survives_its_line() {
        let given =
            json!({ "step": 3, "val": { "loss": "NaN" }, "ok": true, "no": null, "by": "me" });
        let (record, others) = from_value(&given).unwrap();
        let line = serde_json::to_string(&record).unwrap();
        assert_eq!(line, r#"{"ok":1,"step":3,"val.loss":"NaN"}"#);
        assert_eq!(others, ["by"]);
        let text = format!("ep\":1}}\n{line}\n{{\"step\":4,\"x\":-0.0}}\n{{\"step\":5}}");
        assert_eq!(Vec::from_iter(records(text.as_bytes()).map(|(at, _)| at)), [7, 42]);
        let latest = latest(text.as_bytes());
        assert!(latest["val.loss"].is_nan() && latest["step"] == 4.0 && latest.get("no").is_none());
    }
}
