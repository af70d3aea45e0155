//! Times in JSON, as RFC 3339 text in UTC.

use std::time::SystemTime;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser::Error};

pub fn serialize<S: Serializer>(time: &SystemTime, to: S) -> Result<S::Ok, S::Error> {
    // A fixed width, so that the texts sort and data frames read one format.
    to.collect_str(&format_args!("{:.6}", Timestamp::try_from(*time).map_err(S::Error::custom)?))
}

pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<SystemTime, D::Error> {
    Timestamp::deserialize(from).map(Into::into)
}

pub mod option {
    use super::*;

    #[derive(Serialize, Deserialize)]
    struct Text(#[serde(with = "super")] SystemTime);

    pub fn serialize<S: Serializer>(time: &Option<SystemTime>, to: S) -> Result<S::Ok, S::Error> {
        time.map(Text).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SystemTime>, D::Error> {
        Ok(Option::<Text>::deserialize(from)?.map(|text| text.0))
    }
}
