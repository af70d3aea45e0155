//! A command's words, with `{column}` inside them.
//!
//! Braces around anything but a name stay as they are, and so does `${NAME}`, so that JSON, awk and
//! shell text need no escaping. A value is never searched for braces itself.

use std::{
    ffi::OsString,
    os::unix::ffi::{OsStrExt, OsStringExt},
};

/// The placeholder that every sweep has.
pub const INDEX: &str = "index";

enum Piece {
    Byte(u8),
    Index,
    Column(usize),
}

#[derive(Default)]
pub struct Template(Vec<Vec<Piece>>);

impl Template {
    /// The error is a name in braces that is no column.
    pub fn new(words: &[OsString], columns: &[String]) -> Result<Self, String> {
        let words = words.iter().map(|word| pieces(word.as_bytes(), columns));
        words.collect::<Result<_, _>>().map(Self)
    }

    /// A template whose columns are whichever names it has, and those names.
    pub fn with_any_columns(words: &[OsString]) -> (Self, Vec<String>) {
        let mut columns = Vec::new();
        loop {
            match Self::new(words, &columns) {
                Ok(template) => return (template, columns),
                Err(name) => columns.push(name),
            }
        }
    }

    /// The columns that it uses.
    pub fn columns(&self) -> impl Iterator<Item = usize> {
        self.0.iter().flatten().filter_map(|piece| match piece {
            Piece::Column(column) => Some(*column),
            _ => None,
        })
    }

    pub fn varies(&self) -> bool {
        self.0.iter().flatten().any(|piece| !matches!(piece, Piece::Byte(_)))
    }

    pub fn fill<'a>(&self, index: u64, cell: impl Fn(usize) -> &'a str) -> Vec<OsString> {
        let word = |pieces: &Vec<Piece>| {
            let mut bytes = Vec::new();
            for piece in pieces {
                match piece {
                    Piece::Byte(byte) => bytes.push(*byte),
                    Piece::Index => bytes.extend(index.to_string().bytes()),
                    Piece::Column(column) => bytes.extend(cell(*column).bytes()),
                }
            }
            OsString::from_vec(bytes)
        };
        self.0.iter().map(word).collect()
    }
}

fn pieces(word: &[u8], columns: &[String]) -> Result<Vec<Piece>, String> {
    let (mut pieces, mut at) = (Vec::new(), 0);
    while let Some(&byte) = word.get(at) {
        let (before, rest) = word.split_at(at);
        let escaped = rest.strip_prefix(b"{").and_then(|inner| {
            let (braced, after) = inner.split_at(placeholder(inner, columns)?.len() + 2);
            after.starts_with(b"}").then_some(braced)
        });
        if let Some(braced) = escaped {
            pieces.extend(braced.iter().copied().map(Piece::Byte));
            at += braced.len() + 2;
        } else if let Some(name) = placeholder(rest, columns).filter(|_| !before.ends_with(b"$")) {
            pieces.push(match column_named(name, columns) {
                Some(column) => Piece::Column(column),
                None if name == INDEX => Piece::Index,
                None => return Err(name.into()),
            });
            at += name.len() + 2;
        } else {
            pieces.push(Piece::Byte(byte));
            at += 1;
        }
    }
    Ok(pieces)
}

/// Case counts only where it must, since spreadsheets capitalise what is typed into them.
fn column_named(name: &str, columns: &[String]) -> Option<usize> {
    let mut alike =
        (0..columns.len()).filter(|at| columns[*at].to_lowercase() == name.to_lowercase());
    let only = alike.next().filter(|_| alike.next().is_none() && name != INDEX);
    columns.iter().position(|column| column == name).or(only)
}

/// The name in the braces that `text` starts with, if it is a column's or looks like one.
fn placeholder<'a>(text: &'a [u8], columns: &[String]) -> Option<&'a str> {
    let inner = text.strip_prefix(b"{")?;
    let end =
        inner.iter().position(|byte| b"{}".contains(byte)).filter(|end| inner[*end] == b'}')?;
    let name = std::str::from_utf8(&inner[..end]).ok()?;
    let is_in_names = |character: char| {
        character.is_alphanumeric()
            || "_-.".contains(character)
            || columns.iter().any(|column| column.contains(character) && character == ' ')
    };
    let looks_like_one = name.starts_with(|first: char| first.is_alphabetic() || first == '_')
        && !name.contains("..")
        && name.chars().all(is_in_names);
    (looks_like_one || columns.iter().any(|column| column == name)).then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(word: &str) -> Result<String, String> {
        let columns = ["lr", "größe (m)", "0"].map(String::from);
        let template = Template::new(&[word.into()], &columns)?;
        Ok(template.fill(7, |column| ["{lr} $x", "é", "zero"][column])[0].display().to_string())
    }

    #[test]
    fn names_are_replaced_and_other_braces_stay() {
        for (word, filled) in [
            ("--lr={lr}", "--lr={lr} $x"),
            ("{index}{größe (m)}/{0}", "7é/zero"),
            (r#"{"a":{"i":{index}}}"#, r#"{"a":{"i":7}}"#),
            ("{{lr}} {{other}}", "{lr} {other}"),
            (
                "${HOME} ${lr} {} {1} {a..z} {a,b} {print $1} { }{",
                "${HOME} ${lr} {} {1} {a..z} {a,b} {print $1} { }{",
            ),
            ("{LR}", "{lr} $x"),
            ("", ""),
        ] {
            assert_eq!(fill(word).as_deref(), Ok(filled));
        }
    }

    #[test]
    fn a_name_that_is_no_column_is_refused() {
        for name in ["learning_rate", "model.size", "learning rate"] {
            assert_eq!(fill(&format!("x={{{name}}}")), Err(name.into()));
        }
    }

    #[test]
    fn fuzz_the_words() {
        let columns = ["lr", "größe (m)", "0"].map(String::from);
        let samples = ["--lr={lr}", "{index}{größe (m)}/{0}", r#"{{lr}} ${lr} {"a":{index}}"#];
        sendoff_testing::fuzz_bytes(&samples, 0, |word| {
            let word = [OsString::from_vec(word.into())];
            let Ok(template) = Template::new(&word, &columns) else { return };
            let filled = template.fill(7, |_| "{index}");
            assert!(
                template.varies() || word[0].display().to_string().contains("{{") || filled == word
            );
        });
    }

    #[test]
    fn any_value_is_passed_on_as_it_is() {
        let template = Template::new(&["<{a}>".into()], &["a".into()]).unwrap();
        sendoff_testing::cases(1000, |random| {
            let value = sendoff_testing::text(random);
            assert_eq!(template.fill(0, |_| &value), [OsString::from(format!("<{value}>"))]);
        });
    }
}
