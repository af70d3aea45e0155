//! Times, sizes and signals, with the text that stands for them in files and flags.

mod memory;
mod number;
mod signal;
mod span;

use std::{fmt, marker::PhantomData, str::FromStr};

pub use memory::{Memory, whole_mib};
use serde::de;
pub use signal::Signal;
pub use span::Span;

/// Shows and serialises a type as its text, and reads an integer as that integer's text.
macro_rules! as_text {
    ($kind:ty, $expected:literal) => {
        impl fmt::Debug for $kind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl serde::Serialize for $kind {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $kind {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let visitor = TextVisitor($expected, PhantomData);
                // bincode cannot say what comes next.
                match deserializer.is_human_readable() {
                    true => deserializer.deserialize_any(visitor),
                    false => deserializer.deserialize_str(visitor),
                }
            }
        }
    };
}

as_text!(Span, "a time such as \"2h30m\", or a whole number of minutes");
as_text!(Memory, "a size such as \"7G\", or a whole number of MiB");
as_text!(Signal, "a signal such as \"USR1\"");

struct TextVisitor<T>(&'static str, PhantomData<T>);

impl<T: FromStr<Err: fmt::Display>> de::Visitor<'_> for TextVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_and_text_both_deserialise() {
        let read: (Span, Memory, Signal) = serde_json::from_str("[90, 512, 15]").unwrap();
        let text = serde_json::to_string(&read).unwrap();
        assert_eq!(text, r#"["1h30m","512M","TERM"]"#);
        assert_eq!(serde_json::from_str::<(Span, Memory, Signal)>(&text).unwrap(), read);
        assert!(serde_json::from_str::<Span>("-1").is_err());
        assert!(serde_json::from_str::<Span>("1.5").is_err());
    }
}
