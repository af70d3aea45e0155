//! The rows of a CSV, TSV or JSON Lines file, with each value as it was typed.
//!
//! An error is text that the caller appends to the file's name.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap, HashSet},
};

use chardetng::EncodingDetector;
use encoding_rs::{Encoding, UTF_8};
use sendoff::{__private::json, Value};
use serde_json::value::RawValue;

use crate::show::counted;

const DELIMITERS: [u8; 4] = *b",;\t|";

pub struct Rows {
    pub columns: Vec<String>,
    pub header_line: usize,
    rows: Vec<SweepRow>,
}

struct SweepRow {
    line: usize,
    /// Each cell has its column's number, and they are sorted by it. A line of JSON may lack some.
    cells: Vec<(usize, String)>,
    /// For a line of JSON, its values with their types.
    typed: Option<Value>,
}

pub fn decode<'a>(
    bytes: &'a [u8],
    named: Option<&'static Encoding>,
    source: &str,
) -> Result<Cow<'a, str>, String> {
    let encoding = named.unwrap_or_else(|| {
        let mut detector = EncodingDetector::new();
        detector.feed(bytes, true);
        detector.guess(None, true)
    });
    let (text, used, is_malformed) = encoding.decode(bytes);
    let name = used.name();
    if text.contains('\0') {
        return Err(" is not text; if it is a workbook, save it as CSV".into());
    }
    if is_malformed {
        let line = text.split('\u{fffd}').next().unwrap_or_default().split('\n').count();
        return Err(format!(", line {line}, is not {name}; name its encoding with --encoding"));
    }
    if named.is_none() && used != UTF_8 && Encoding::for_bom(bytes).is_none() {
        log::warn!("{source} is not UTF-8, and is read as {name}; --encoding changes that");
    }
    Ok(text)
}

impl Rows {
    /// `is_named_json` is true if the file's name says that it is JSON.
    pub fn parse(text: &str, delimiter: Option<u8>, is_named_json: bool) -> Result<Self, String> {
        // A line break inside a cell is then the same whichever system saved the file.
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let first = text.lines().map(str::trim).find(|line| !line.is_empty() && !is_comment(line));
        let is_json =
            delimiter.is_none() && first.map_or(is_named_json, |line| line.starts_with(['{', '[']));
        let rows = if is_json { Self::of_json(&text)? } else { Self::of_table(&text, delimiter)? };
        match (rows.rows.is_empty(), is_json) {
            (true, true) => Err(" has no rows; it needs an object on each line".into()),
            (true, false) => {
                Err(" has no rows; it needs a line of column names, and a line for each item"
                    .into())
            }
            (false, _) => Ok(rows),
        }
    }

    pub fn is_json(&self) -> bool {
        self.rows.first().is_some_and(|row| row.typed.is_some())
    }

    fn of_json(text: &str) -> Result<Self, String> {
        let (mut columns, mut rows) = (Vec::<String>::new(), Vec::new());
        let mut known = HashMap::new();
        for (line, text) in
            (1..).zip(text.lines()).filter(|(_, text)| !text.trim().is_empty() && !is_comment(text))
        {
            let quoted = json::quote_numbers(text.as_bytes());
            let text = str::from_utf8(&quoted).unwrap_or(text);
            let refuse = |why: serde_json::Error| {
                let why = why.to_string().replace(" at line 1 column ", " at column ");
                format!(", line {line}: {why}; JSON Lines has one whole object on each line")
            };
            let fields: BTreeMap<String, &RawValue> = serde_json::from_str(text).map_err(refuse)?;
            let cell = |(name, raw): (String, &RawValue)| {
                let column = *known.entry(name).or_insert_with_key(|name| {
                    columns.push(name.clone());
                    columns.len() - 1
                });
                (column, serde_json::from_str(raw.get()).unwrap_or_else(|_| raw.get().to_owned()))
            };
            let mut cells: Vec<(usize, String)> = fields.into_iter().map(cell).collect();
            cells.sort_unstable();
            let typed = Some(serde_json::from_str(text).map_err(refuse)?);
            rows.push(SweepRow { line, cells, typed });
        }
        Ok(Self { columns, header_line: rows.first().map_or(1, |row| row.line), rows })
    }

    fn of_table(text: &str, delimiter: Option<u8>) -> Result<Self, String> {
        // Excel reads and writes this hint. Its line stays, so that the others keep their numbers.
        let (hint, text) = match text.as_bytes() {
            [b's', b'e', b'p', b'=', hint, b'\n', ..] => (Some(*hint), &text[5..]),
            _ => (None, text),
        };
        let delimiter = delimiter.or(hint).map_or_else(|| delimiter_of(text), Ok)?;
        let mut records = records(text, delimiter)?.into_iter();
        let (header_line, header) = records.next().unwrap_or_default();
        let names: Vec<&str> = header.iter().map(|name| name.trim()).collect();
        let columns: Vec<String> =
            names.iter().filter(|name| !name.is_empty()).map(|name| name.to_string()).collect();
        let mut seen = HashSet::new();
        if let Some(name) = columns.iter().find(|name| !seen.insert(*name)) {
            return Err(format!(
                ", line {header_line}, has two columns named {name:?}; rename one"
            ));
        }
        let width = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        // Where the header shows that ", " separates, that space is no part of a value.
        let is_spaced =
            width > 1 && header.iter().take(width).skip(1).all(|name| name.starts_with(' '));
        let unspaced = |(at, cell): (usize, &String)| {
            cell.strip_prefix(' ').filter(|_| is_spaced && at > 0).unwrap_or(cell).to_owned()
        };
        let records = Vec::from_iter(records);
        let mut commented =
            records.iter().filter(|(_, record)| record.first().is_some_and(|it| is_comment(it)));
        if let Some((line, _)) = commented.next() {
            let more = Some(commented.count())
                .filter(|more| *more > 0)
                .map(|more| format!(" and {more} more"));
            log::warn!(
                "line {line}{} may be commented out, but a table has no comments, so each row is an item; remove those that should not run",
                more.unwrap_or_default()
            );
        }
        let row = |(line, record): (usize, CsvRecord)| {
            if record.len() < width || record.iter().skip(width).any(|cell| !cell.trim().is_empty())
            {
                return Err(format!(
                    ", line {line}, has {}, but the header on line {header_line} names {}; give every row a \
                     value for each column, put a value that holds {:?} in double quotes, and put nothing above \
                     the header",
                    counted(record.len(), "value"),
                    counted(width, "column"),
                    char::from(delimiter),
                ));
            }
            let cells = record.iter().enumerate().map(unspaced).zip(&names);
            let named = cells.filter(|(_, name)| !name.is_empty()).map(|(cell, _)| cell);
            Ok(SweepRow { line, cells: named.enumerate().collect(), typed: None })
        };
        Ok(Self {
            columns,
            header_line,
            rows: records.into_iter().map(row).collect::<Result<_, _>>()?,
        })
    }

    /// Refuses a row that lacks one of these columns, and points out one where it is empty.
    pub fn require(&self, columns: impl Iterator<Item = usize>) -> Result<(), String> {
        for column in columns {
            let name = &self.columns[column];
            if let Some(SweepRow { line, .. }) =
                self.rows.iter().find(|it| it.cell(column).is_none())
            {
                return Err(format!(", line {line}, has no {name:?}, which the command uses"));
            }
            let is_null = |row: &SweepRow| row.typed.as_ref().is_some_and(|it| it[name].is_null());
            let empty = self.rows.iter().find(|row| row.cell(column) == Some("") || is_null(row));
            if let Some(SweepRow { line, .. }) = empty {
                log::warn!("line {line} has no value for {name:?}, and is submitted as it is");
            }
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn text(&self, row: usize, column: usize) -> &str {
        self.rows[row].cell(column).unwrap_or_default()
    }

    pub fn input(&self, row: usize) -> Value {
        let row = &self.rows[row];
        let named = row.cells.iter().map(|(column, cell)| (&self.columns[*column], cell.as_str()));
        row.typed.clone().unwrap_or_else(|| named.collect())
    }
}

impl SweepRow {
    fn cell(&self, column: usize) -> Option<&str> {
        let at = self.cells.binary_search_by_key(&column, |(column, _)| *column).ok()?;
        Some(&self.cells[at].1)
    }
}

fn is_comment(text: &str) -> bool {
    let text = text.trim_start();
    text.starts_with('#') || text.starts_with("// ") || text.starts_with("//{")
}

type CsvRecord = Vec<String>;

/// Each record, with the line that it starts on.
fn split(text: &str, delimiter: u8) -> impl Iterator<Item = (usize, CsvRecord)> {
    let mut builder = csv::ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(delimiter);
    // One record is reused, since a clone keeps room for the widest so far.
    let (mut reader, mut record) = (builder.from_reader(text.as_bytes()), csv::ByteRecord::new());
    std::iter::from_fn(move || {
        // Nothing fails where bytes come from memory and a record may have any width.
        reader.read_byte_record(&mut record).ok().filter(|has_read| *has_read)?;
        let (line, byte) = record.position().map_or((1, 0), |at| (at.line(), at.byte()));
        let skipped = text.bytes().skip(byte as usize).take_while(|byte| *byte == b'\n').count();
        let cells = record.iter().map(|cell| String::from_utf8_lossy(cell).into_owned());
        Some((line as usize + skipped, cells.collect()))
    })
}

fn is_blank(record: &CsvRecord) -> bool {
    record.iter().all(|cell| cell.trim().is_empty())
}

/// The records that are not blank.
fn records(text: &str, delimiter: u8) -> Result<Vec<(usize, CsvRecord)>, String> {
    // A quote that is never closed swallows this last line, which is how it is detected.
    let marked = format!("{text}\n\0");
    let mut records: Vec<_> = split(&marked, delimiter).filter(|(_, it)| !is_blank(it)).collect();
    match records.pop() {
        Some((line, last)) if last != ["\0"] => Err(format!(
            ", line {line}, opens a quote that is never closed; write a quote inside a value as \"\""
        )),
        _ => Ok(records),
    }
}

/// The delimiter that splits the header. If several do, the one that splits every row alike.
fn delimiter_of(text: &str) -> Result<u8, String> {
    let widths = |delimiter| {
        split(text, delimiter).filter(|(_, it)| !is_blank(it)).map(|(_, record)| record.len())
    };
    let splits_header = |delimiter: &u8| widths(*delimiter).next().is_some_and(|width| width > 1);
    let splits_all = |delimiter: &u8| widths(*delimiter).min() == widths(*delimiter).max();
    let possible: Vec<u8> = DELIMITERS.into_iter().filter(splits_header).collect();
    let [one, another, ..] = possible[..] else { return Ok(*possible.first().unwrap_or(&b',')) };
    match possible.iter().copied().filter(splits_all).collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        _ => Err(format!(
            " has both {:?} and {:?} in its header; say which separates the columns with --delimiter",
            one as char, another as char
        )),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(bytes: &[u8]) -> Result<Vec<Value>, String> {
        let rows = Rows::parse(&decode(bytes, None, "it")?, None, false)?;
        Ok((0..rows.len()).map(|row| rows.input(row)).collect())
    }

    #[test]
    fn a_spreadsheets_file_gives_the_rows_of_a_clean_one() {
        let clean = "lr,café\n0.010,\"a, \"\"b\"\"\"\n007, crème \n";
        let expected =
            [json!({"lr": "0.010", "café": "a, \"b\""}), json!({"lr": "007", "café": " crème "})];
        let wide: Vec<u8> =
            format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [
            clean.as_bytes(),
            clean.trim_end_matches('\n').as_bytes(),
            clean.replace('\n', "\r").as_bytes(),
            "\u{feff};;\r\nlr;café;\r\n0.010;\"a, \"\"b\"\"\";\r\n;;\r\n\r\n007; crème ;\r\n;;\r\n"
                .as_bytes(),
            "sep=;\nlr;café\n0.010;a, \"b\"\n007; crème \n".as_bytes(),
            "\t lr \tcafé\n0\t0.010\ta, \"b\"\n1\t007\t crème \n".as_bytes(),
            &encoding_rs::WINDOWS_1252.encode(clean).0,
            &wide,
            "lr; café\n0.010; a, \"b\"\n007;  crème \n".as_bytes(),
        ] {
            assert_eq!(read(bytes).unwrap(), expected, "{}", String::from_utf8_lossy(bytes));
        }
    }

    #[test]
    fn a_comma_is_text_where_semicolons_separate() {
        assert_eq!(
            read(b"size, m;n\n1,5;2\n3;4\n").unwrap()[0],
            json!({"size, m": "1,5", "n": "2"})
        );
    }

    #[test]
    fn json_keeps_its_digits_for_the_command_and_its_types_for_the_result() {
        let text = "{\"lr\": 1e-3, \"s\": \"a\\tb\", \"v\": [1, 2]}\n\n{\"lr\": 0.10}\n";
        let rows = Rows::parse(text, None, false).unwrap();
        let texts = [rows.text(0, 0), rows.text(0, 1), rows.text(0, 2), rows.text(1, 0)];
        assert_eq!(texts, ["1e-3", "a\tb", "[1, 2]", "0.10"]);
        assert_eq!(rows.input(1), json!({"lr": 0.1}));
        assert_eq!(rows.require([0].into_iter()), Ok(()));
        assert!(rows.require([1].into_iter()).unwrap_err().starts_with(", line 3, has no \"s\""));
    }

    #[test]
    fn a_fault_is_refused_with_its_line() {
        for (text, said) in [
            (
                "a,b\r\n\r\n\"1\r\n1\",2\r\n\r\n3\r\n",
                ", line 6, has 1 value, but the header on line 1 names 2",
            ),
            ("sep=;\na;b\n1;2;3\n", ", line 3, has 3 values, but the header on line 2"),
            ("lr\n0,5\n", ", line 2, has 2 values"),
            ("a,b,\n0,5,1\n", ", line 2, has 3 values"),
            ("a,b\n1,\"2\n3,4\n", ", line 2, opens a quote"),
            ("a,b,a\n1,2,3\n", ", line 1, has two columns named \"a\""),
            ("a,b;c\n1,2;3\n", " has both ',' and ';'"),
            ("{\"a\": 1}\n{\"a\": }\n", ", line 2: expected value at column 7"),
            ("[{\"a\": 1}]", ", line 1: invalid type: sequence"),
            ("a,b\n,\n", " has no rows"),
            ("", " has no rows"),
            ("PK\x03\x04\0\0", " is not text"),
        ] {
            let refusal = read(text.as_bytes()).unwrap_err();
            assert!(refusal.starts_with(said), "{text:?}: {refusal}");
        }
    }

    #[test]
    fn memory_does_not_grow_with_rows_times_columns() {
        let new_keys: String = (0..3000).map(|key| format!("{{\"k{key}\":1}}\n")).collect();
        let header: String = (0..3000).map(|column| format!("c{column},")).collect();
        for (text, is_sound) in [(new_keys, true), (header + &"\n1".repeat(3000), false)] {
            let peak = sendoff_testing::peak_bytes(|| {
                assert_eq!(Rows::parse(&text, None, false).is_ok(), is_sound)
            });
            assert!(peak < 8 << 20, "{peak}");
        }
    }

    #[test]
    fn any_value_in_quotes_is_read_as_it_is() {
        sendoff_testing::cases(500, |random| {
            let value = sendoff_testing::text(random).replace(['\0', '\r'], "");
            let (quoted, d) = (
                value.replace('"', "\"\""),
                char::from(sendoff_testing::pick(random, &DELIMITERS)),
            );
            for text in
                [format!("a{d}b\n1{d}\"{quoted}\"\n"), json!({"a": "1", "b": value}).to_string()]
            {
                assert_eq!(read(text.as_bytes()).unwrap(), [json!({"a": "1", "b": value})]);
            }
        });
    }

    #[test]
    fn fuzz_the_files() {
        let samples: [&[u8]; 5] = [
            b"lr,name\n0.010,\"a, \"\"b\"\"\"\n007,c\n",
            b"\xef\xbb\xbfsep=;\r\nlr; caf\xc3\xa9;\r\n1; 2;\r\n;;\r\n",
            b"lr\tcaf\xe9\r1\tcr\xe8me\r",
            b"\xff\xfea\0,\0b\0\n\x001\0,\x002\0",
            b"{\"lr\": 1e-3, \"v\": [1, {\"s\": \"a\\tb\"}]}\n\n{\"lr\": null}\n",
        ];
        sendoff_testing::fuzz_bytes(&samples, 0, |bytes| {
            match decode(bytes, None, "it").and_then(|text| Rows::parse(&text, None, false)) {
                Ok(rows) => {
                    let is_whole = rows.require(0..rows.columns.len().min(3)).is_ok();
                    assert!(is_whole || rows.rows[0].typed.is_some());
                    assert!(rows.input(rows.len() - 1).is_object());
                }
                Err(refusal) => assert!(refusal.contains("; "), "no cure in {refusal:?}"),
            }
        });
    }
}
