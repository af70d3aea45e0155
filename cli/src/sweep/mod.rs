//! One command for each index, each row of a file, each point of a grid or each line of a list.

mod grid;
mod rows;

use std::{
    ffi::OsString,
    io::Read,
    path::{Path, PathBuf},
};

use encoding_rs::Encoding;
use grid::{Axis, Grid};
use rows::Rows;
use sendoff::{
    __private::{INDEX, Numbers, Template},
    Command, Options,
};
use serde_json::json;

use crate::{CliError, Result};

/// A sweep's file is held in memory, so that all of it is checked before anything is queued.
const MAX_FILE_BYTES: u64 = 256 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Sweeps and pipelines")]
#[command(group = clap::ArgGroup::new("items").args(["array", "each", "grid", "commands", "each_result"]))]
#[command(group = clap::ArgGroup::new("file").args(["each", "commands"]))]
pub struct SweepFlags {
    /// An item for each number, such as 0-99, 1,5,9 or 0-90:10%4; {index} in the command is replaced
    #[arg(short, long, value_name = "NUMBERS")]
    array: Option<Numbers>,
    /// An item for each row of a CSV, TSV or JSON Lines file, or - for standard input; {COLUMN} is replaced
    #[arg(long, value_name = "FILE")]
    each: Option<PathBuf>,
    /// An item for each combination of values; repeat it for each name. {NAME} is replaced
    #[arg(long, value_name = "NAME=A,B")]
    grid: Vec<Axis>,
    /// An item for each line of a file, or of - for standard input, which bash runs
    #[arg(long, value_name = "FILE", conflicts_with_all = ["command", "script"])]
    commands: Option<PathBuf>,
    /// An item for each of an array's results, once that is there; {result} and {FIELD} are replaced
    #[arg(long, value_name = "ID")]
    pub each_result: Option<String>,
    /// What separates the file's columns, such as ';' or tab [default: as its header shows]
    #[arg(long, requires = "each", value_name = "CHARACTER", value_parser = delimiter)]
    delimiter: Option<u8>,
    /// The file's encoding, such as windows-1252 [default: as its bytes show]
    #[arg(long, requires = "file", value_name = "NAME", value_parser = encoding)]
    encoding: Option<&'static Encoding>,
}

fn delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | br"\t" => Ok(b'\t'),
        &[byte] if !b"\"\r\n".contains(&byte) => Ok(byte),
        _ => Err("give one character, such as ';', or the word tab"),
    }
}

fn encoding(name: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(name.as_bytes())
        .ok_or("give a name such as utf-8, windows-1252 or shift_jis")
}

/// A sweep that has been checked, so that each of its commands can be made.
pub struct Sweep {
    template: Template,
    items: SweepItems,
}

enum SweepItems {
    Indices(Numbers),
    Rows(Rows),
    Grid(Grid),
    Lines(Vec<String>),
}

impl SweepFlags {
    /// The sweep of `words`, if the flags ask for one.
    pub fn read(&self, words: &[OsString]) -> Result<Option<Sweep>> {
        if let Some(path) = &self.commands {
            return self.read_commands(path).map(Some);
        } else if !self.grid.is_empty() {
            return read_grid(&self.grid, words).map(Some);
        }
        let Some(indices) = self.array.clone() else {
            return self.each.as_ref().map(|path| self.read_rows(path, words)).transpose();
        };
        let known = "--array gives only {index}, and --each FILE gives columns";
        let template = Template::new(words, &[]).map_err(|name| unknown(&name, known))?;
        Ok(Some(Sweep { template, items: SweepItems::Indices(indices) }))
    }

    /// The text of a file, and what to call it.
    fn read_file(&self, path: &Path) -> Result<(String, String)> {
        let is_piped = path == Path::new("-");
        let source = if is_piped { "standard input".into() } else { path.display().to_string() };
        let mut bytes = Vec::new();
        let mut read = |from: &mut dyn Read| from.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes);
        let length = match is_piped {
            true => read(&mut std::io::stdin()),
            false => std::fs::File::open(path).and_then(|mut file| read(&mut file)),
        };
        let length =
            length.map_err(|why| CliError::usage(format!("cannot read {source}: {why}")))?;
        if length as u64 > MAX_FILE_BYTES {
            return Err(CliError::usage(format!("{source} is over 256 MiB; split the sweep")));
        }
        let text = rows::decode(&bytes, self.encoding, &source);
        Ok((text.map_err(|why| CliError::usage(format!("{source}{why}")))?.into(), source))
    }

    fn read_commands(&self, path: &Path) -> Result<Sweep> {
        let (text, source) = self.read_file(path)?;
        let (text, mut lines) = (text.replace("\r\n", "\n"), Vec::<String>::new());
        let mut goes_on = false;
        for line in text.split(['\n', '\r']) {
            match lines.last_mut() {
                Some(last) if goes_on => last.extend(["\n", line]),
                _ if line.trim().is_empty() || line.trim_start().starts_with('#') => continue,
                _ => lines.push(line.into()),
            }
            goes_on = (line.len() - line.trim_end_matches('\\').len()) % 2 == 1;
        }
        if lines.is_empty() {
            return Err(CliError::usage(format!("{source} has no commands; put one on each line")));
        }
        Ok(Sweep { template: Template::default(), items: SweepItems::Lines(lines) })
    }

    fn read_rows(&self, path: &Path, words: &[OsString]) -> Result<Sweep> {
        let (text, source) = self.read_file(path)?;
        let in_source = |why| CliError::usage(format!("{source}{why}"));
        let is_named_json = path.extension().is_some_and(|it| {
            ["jsonl", "ndjson", "json"].iter().any(|known| it.eq_ignore_ascii_case(known))
        });
        let rows = Rows::parse(&text, self.delimiter, is_named_json).map_err(in_source)?;
        let template = Template::new(words, &rows.columns).map_err(|name| {
            let columns: Vec<_> = rows.columns.iter().map(|name| format!("{{{name}}}")).collect();
            let line = rows.header_line;
            unknown(&name, &format!("{source}, line {line}, gives {}", columns.join(", ")))
        })?;
        // `{}` suggests input for xargs, which has no header, so its first item would be lost.
        if !template.varies() && words.iter().any(|word| word.to_string_lossy().contains("{}")) {
            return Err(CliError::usage(match rows.columns.first().filter(|_| rows.is_json()) {
                Some(name) => format!(
                    "{{}} names no field of {source}; write a name in the braces, as in {{{name}}}"
                ),
                None if rows.is_json() => {
                    format!("{{}} names no field, and {source} has none; give its objects some")
                }
                None => format!(
                    "{{}} names no column: begin {source} with a line of names, such as file, and write {{file}}"
                ),
            }));
        }
        rows.require(template.columns()).map_err(in_source)?;
        Ok(Sweep { template, items: SweepItems::Rows(rows) })
    }
}

fn read_grid(axes: &[Axis], words: &[OsString]) -> Result<Sweep> {
    let grid = Grid::new(axes).map_err(CliError::usage)?;
    let known = format!("--grid gives {{{}}}", grid.names().join("}, {"));
    let template = Template::new(words, &grid.names()).map_err(|name| unknown(&name, &known))?;
    for (_, name) in
        grid.names().iter().enumerate().filter(|(at, _)| !template.columns().any(|it| it == *at))
    {
        log::warn!(
            "the command has no {{{name}}}, so the items that differ in that alone get the same arguments"
        );
    }
    Ok(Sweep { template, items: SweepItems::Grid(grid) })
}

fn unknown(name: &str, known: &str) -> CliError {
    CliError::usage(format!(
        "the command has {{{name}}}, which is no column: {known}; to pass the braces on, write {{{{{name}}}}}"
    ))
}

impl Sweep {
    pub fn len(&self) -> usize {
        match &self.items {
            SweepItems::Indices(indices) => indices.len,
            SweepItems::Rows(rows) => rows.len(),
            SweepItems::Grid(grid) => grid.len,
            SweepItems::Lines(lines) => lines.len(),
        }
    }

    /// The numbers of `--array`, and what its `%4` asks for.
    pub fn options(&self) -> Options {
        let SweepItems::Indices(indices) = &self.items else { return Options::new() };
        let numbered = Options::new().array(&indices.text);
        indices.max_running.into_iter().fold(numbered, Options::max_running)
    }

    /// Each item's words, and `start` with those words after it.
    pub fn commands<'a>(
        &'a self,
        start: &'a Command,
    ) -> Box<dyn Iterator<Item = (Vec<OsString>, Command)> + 'a> {
        if !self.template.varies() && self.len() > 1 && matches!(self.items, SweepItems::Rows(_)) {
            log::warn!("the command has no {{column}}, so every item gets the same arguments");
        }
        match &self.items {
            SweepItems::Indices(indices) => Box::new(indices.iter().map(|index| {
                let words = self.template.fill(index, |_| "");
                let command = start.clone().args(&words).input(json!({ INDEX: index }));
                (words, command)
            })),
            SweepItems::Rows(rows) => Box::new((0..rows.len()).map(|row| {
                let words = self.template.fill(row as u64, |column| rows.text(row, column));
                let command = start.clone().args(&words).input(rows.input(row));
                (words, command)
            })),
            SweepItems::Grid(grid) => Box::new((0..grid.len).map(|point| {
                let words = self.template.fill(point as u64, |axis| grid.text(point, axis));
                let command = start.clone().args(&words).input(grid.input(point));
                (words, command)
            })),
            SweepItems::Lines(lines) => Box::new(lines.iter().map(|line| {
                let words = Vec::from(["bash", "-c", "--", line].map(OsString::from));
                let command = start.clone().args(&words).input(line.as_str().into());
                (words, command)
            })),
        }
    }
}
