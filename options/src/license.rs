//! Licences and hierarchical resources.
#![warn(missing_docs)]

use std::{fmt, str::FromStr};

use sendoff_store::{Error, Result, err};
use serde::{Deserialize, Serialize};

/// A request for a licence or a hierarchical resource, or for one of several.
///
/// As text it is what Slurm takes: `matlab`, `matlab:2`, `power:full_node`, `a:1|b:1` or
/// `disk:1[mode=fast]`. A wrong name is reported when a job is submitted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
#[must_use = "a licence does nothing until options are given it"]
pub struct License {
    /// Any one of these will do. There is at least one.
    choices: Vec<LicenseChoice>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct LicenseChoice {
    name: String,
    count: Option<String>,
    arguments: Option<String>,
}

impl License {
    /// One of the licence or resource `name`.
    pub fn new(name: impl Into<String>) -> Self {
        Self { choices: vec![LicenseChoice { name: name.into(), count: None, arguments: None }] }
    }

    /// Asks for this many.
    pub fn count(self, count: u32) -> Self {
        self.named_count(count.to_string())
    }

    /// Asks for a count that the site has given a name, such as `"full_node"`.
    pub fn named_count(self, name: impl Into<String>) -> Self {
        self.with_last(|choice| choice.count = Some(name.into()))
    }

    /// Text for the resource's plugin, such as `"mode=fast"`. It is passed on as it is.
    pub fn arguments(self, text: impl Into<String>) -> Self {
        self.with_last(|choice| choice.arguments = Some(text.into()))
    }

    /// Lets `other` do instead. The other methods then apply to `other`.
    pub fn or(mut self, other: License) -> Self {
        self.choices.extend(other.choices);
        self
    }

    fn with_last(mut self, change: impl FnOnce(&mut LicenseChoice)) -> Self {
        self.choices.last_mut().map(change);
        self
    }

    fn validate(&self) -> Result<()> {
        let is_word = |text: &str| {
            let is_syntax = |c: char| c.is_whitespace() || c.is_control() || ":,;|*[]".contains(c);
            !text.is_empty() && !text.contains(is_syntax)
        };
        for LicenseChoice { name, count, arguments } in &self.choices {
            let is_bracket = |c: char| c.is_control() || "[]".contains(c);
            let why = match (count.as_deref(), arguments) {
                _ if !is_word(name) => {
                    "has a name that is empty or holds a space or one of :,;|*[]"
                }
                (Some(count), _) if !is_word(count) || count.starts_with(['-', '+']) => {
                    "has a count that is neither a whole number nor a name"
                }
                (Some(count), _) if count.parse() == Ok(0) => "has a count of zero",
                (_, Some(text)) if text.contains(is_bracket) => {
                    "has a bracket or a control character in its arguments"
                }
                _ => continue,
            };
            return Err(malformed(&self.to_string(), why));
        }
        Ok(())
    }
}

fn malformed(text: &str, why: &str) -> Error {
    err!(
        "the licence {text:?} {why}; write one as NAME, NAME:COUNT or NAME:COUNT[ARGUMENTS], \
         with | between alternatives"
    )
}

/// Refuses a list that a scheduler would misread.
pub fn validate(option: &str, licenses: &[License]) -> Result<()> {
    licenses.iter().try_for_each(License::validate)?;
    match licenses.iter().find(|license| license.choices.len() > 1) {
        Some(either) if licenses.len() > 1 => Err(err!(
            "the option {option} has the alternatives {either} beside another licence, which no \
             scheduler can express; ask for all of several, or for one of several"
        )),
        _ => Ok(()),
    }
}

impl fmt::Display for License {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, LicenseChoice { name, count, arguments }) in self.choices.iter().enumerate() {
            write!(f, "{}{name}", if at == 0 { "" } else { "|" })?;
            match (count.as_deref(), arguments) {
                (count, Some(text)) => write!(f, ":{}[{text}]", count.unwrap_or("1"))?,
                (Some(count), None) => write!(f, ":{count}")?,
                (None, None) => {}
            }
        }
        Ok(())
    }
}

impl FromStr for License {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut is_bracketed = false;
        let is_between = |c: char| {
            is_bracketed = c == '[' || is_bracketed && c != ']';
            c == '|' && !is_bracketed
        };
        let choice = |part: &str| {
            let bracketed = part.strip_suffix(']').and_then(|part| part.split_once('['));
            let (head, arguments) = bracketed.map_or((part, None), |(a, b)| (a, Some(b.into())));
            let (name, count) =
                head.split_once(':').map_or((head, None), |(a, b)| (a, Some(b.into())));
            LicenseChoice { name: name.into(), count, arguments }
        };
        let license = Self { choices: text.split(is_between).map(choice).collect() };
        license.validate().map(|()| license)
    }
}

impl From<License> for String {
    fn from(license: License) -> Self {
        license.to_string()
    }
}

impl TryFrom<String> for License {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The forms with arguments are constructed: no Slurm that runs here takes them.
    #[test]
    fn text_and_builders_agree() {
        let new = License::new;
        for (license, text) in [
            (new("ansys@db"), "ansys@db"),
            (new("a").count(2).or(new("b")).count(3), "a:2|b:3"),
            (new("power").named_count("full_node"), "power:full_node"),
            (new("disk").count(1).arguments("mode=fast"), "disk:1[mode=fast]"),
            (new("a").count(1).arguments("x=1,y=p|q:r").or(new("b")), "a:1[x=1,y=p|q:r]|b"),
        ] {
            assert_eq!(license.to_string(), text);
            assert_eq!(text.parse::<License>().unwrap(), license);
        }
    }

    #[test]
    fn what_slurm_would_misread_is_refused() {
        for text in
            ["", "a,b", "a:", "a:0", "a:-1", "a:1:2", "a|", "a b", "a:1[x", "a:1[x]]", "a\n"]
        {
            assert!(text.parse::<License>().is_err(), "{text:?}");
        }
        let new = License::new;
        assert!(validate("licenses", &[new("a:1")]).is_err());
        assert!(validate("licenses", &[new("a").or(new("b")), new("c")]).is_err());
        validate("licenses", &[new("a"), new("c")]).unwrap();
    }
}
