//! Finding a script's `#SBATCH` options by sbatch's rules for lines, words and option names.

use crate::slurm::spellings::{self, Takes};

/// This is several times what the most components can use.
const MAX_WORDS: usize = 4096;

/// One option, under its full long name. The value of a flag is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Directive {
    pub line: usize,
    pub name: String,
    pub value: String,
}

/// A line's number, and what is wrong with it.
pub(super) type Fault = (usize, String);

#[derive(Debug)]
pub(super) struct Header {
    /// A plain job has one component.
    pub components: Vec<Vec<Directive>>,
    /// The first line that looks like a directive, and that sbatch takes for a comment.
    pub unread: Option<usize>,
}

pub(super) fn read(text: &str) -> Result<Header, Fault> {
    let (mut components, mut unread, mut has_commands) = (vec![Vec::new()], None, false);
    let mut count = 0;
    for (number, line) in (1..).zip(text.lines()) {
        let rest = line.strip_prefix("#SBATCH").or(line.strip_prefix("#SLURM"));
        let Some(rest) = rest.filter(|_| !has_commands) else {
            let line = line.trim_start();
            has_commands |= !line.is_empty() && !line.starts_with('#');
            unread = unread.or(line.starts_with("#SBATCH").then_some(number));
            continue;
        };
        let mut words = split(rest).map_err(|why| (number, why))?;
        if words.first().is_some_and(|word| ["hetjob", "packjob"].contains(&&*word.to_lowercase()))
        {
            words.remove(0);
            components.push(Vec::new());
        }
        count += words.len() + 1;
        if count > MAX_WORDS {
            return Err((
                number,
                format!("there are over {MAX_WORDS} words of directives; remove some"),
            ));
        }
        let last = components.len() - 1;
        components[last].extend(words.into_iter().map(|word| (number, word)));
    }
    Ok(Header {
        components: components.into_iter().map(options).collect::<Result<_, _>>()?,
        unread,
    })
}

/// A line's words. A `#` outside quotes ends it, even within a word, and nothing is expanded.
fn split(line: &str) -> Result<Vec<String>, String> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match (character, quote) {
            ('\\', _) => word.get_or_insert_default().extend(characters.next()),
            (_, Some(open)) if character == open => quote = None,
            ('"' | '\'', None) => (quote, word) = (Some(character), word.or(Some(String::new()))),
            ('#', None) => break,
            (_, None) if character.is_ascii_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(character),
        }
    }
    match quote {
        Some(open) => Err(format!("a {open} is not closed")),
        None => Ok(words.into_iter().chain(word).collect()),
    }
}

fn options(words: Vec<(usize, String)>) -> Result<Vec<Directive>, Fault> {
    let (mut words, mut found) = (words.into_iter().peekable(), Vec::new());
    while let Some((line, word)) = words.next() {
        if word.starts_with(['–', '—', '−']) {
            return Err((
                line,
                format!("{word:?} is no option; it begins with a dash that is no hyphen"),
            ));
        }
        let (name, takes, attached) = match (word.strip_prefix("--"), word.strip_prefix('-')) {
            (Some(long), _) if !long.is_empty() => long_option(long).map_err(|why| (line, why))?,
            (None, Some(shorts)) if !shorts.is_empty() => {
                let (flags, last) = short_options(shorts).map_err(|why| (line, why))?;
                found.extend(flags.into_iter().map(|name| Directive {
                    line,
                    name,
                    value: "".into(),
                }));
                last
            }
            _ => {
                return Err((
                    line,
                    format!("{word:?} is no option; quote a value that has spaces"),
                ));
            }
        };
        let value = match (takes, attached) {
            (Some(Takes::Nothing), Some(_)) => {
                return Err((line, format!("--{name} takes no value")));
            }
            (_, Some(value)) => value,
            (Some(Takes::Value), None) => {
                words.next().ok_or_else(|| (line, format!("--{name} needs a value")))?.1
            }
            // A site's plugin has added the option, and sbatch will judge it.
            (None, None) => {
                let is_value =
                    |(own, next): &(usize, String)| *own == line && !next.starts_with('-');
                words.next_if(is_value).map(|(_, value)| value).unwrap_or_default()
            }
            (Some(_), None) => String::new(),
        };
        found.push(Directive { line, name, value });
    }
    Ok(found)
}

/// An option's full name, what it takes if that is known, and the value that its word holds.
type Spelled = (String, Option<Takes>, Option<String>);

fn long_option(word: &str) -> Result<Spelled, String> {
    let (name, value) =
        word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value.into())));
    match spellings::named(name)[..] {
        [] => Ok((name.into(), None, value)),
        [only] => Ok((only.long.into(), Some(only.takes), value)),
        [one, other, ..] => {
            Err(format!("--{name} could be --{} or --{}; write it in full", one.long, other.long))
        }
    }
}

/// The flags in a word such as `-Hc4`, and its last option.
fn short_options(word: &str) -> Result<(Vec<String>, Spelled), String> {
    let (mut flags, mut letters) = (Vec::new(), word.chars());
    loop {
        let letter = letters.next();
        let option =
            spellings::all().find(|option| option.short.is_some() && option.short == letter);
        let option =
            option.ok_or_else(|| format!("sbatch has no option -{}", letter.unwrap_or('-')))?;
        let rest = Some(letters.as_str().to_owned()).filter(|rest| !rest.is_empty());
        if option.takes != Takes::Nothing || rest.is_none() {
            return Ok((flags, (option.long.into(), Some(option.takes), rest)));
        }
        flags.push(option.long.into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(text: &str) -> String {
        let component = |all: &Vec<Directive>| {
            Vec::from_iter(all.iter().map(|it| format!("{}={}", it.name, it.value))).join("|")
        };
        Vec::from_iter(read(text).unwrap().components.iter().map(component)).join(" : ")
    }

    #[test]
    fn options_are_found_as_sbatch_finds_them() {
        for (text, expected) in [
            ("#SBATCH -N 2 -c4 --time 5  # -p x", "nodes=2|cpus-per-task=4|time=5"),
            ("#SBATCH -HOn3", "hold=|overcommit=|ntasks=3"),
            ("#SBATCH --part=a#b\n#SBATCH\t--tasks-per-node=2", "partition=a|ntasks-per-node=2"),
            (r#"#SBATCH -J "a 'b' #$c" --comment=d\ e\#"#, "job-name=a 'b' #$c|comment=d e#"),
            ("#SBATCH --exclusive --nice=5 --mem=1", "exclusive=|nice=5|mem=1"),
            ("#SBATCH --image x --gui\n#SBATCH -H", "image=x|gui=|hold="),
            ("\n# a\n##SBATCH -H\n #SBATCH -H\n#SBATCH -O\nls\n#SBATCH -H", "overcommit="),
            ("#SBATCH -n1\n#SBATCH hetjob\n#SBATCH -n2", "ntasks=1 : ntasks=2"),
        ] {
            assert_eq!(found(text), expected, "{text}");
        }
        assert_eq!(read("#SBATCH -H\nls\n#SBATCH -H").unwrap().unread, Some(3));
    }

    #[test]
    fn a_fault_has_its_line() {
        for (line, said) in [
            ("-J 'a", "not closed"),
            ("-J my job", "\"job\" is no option"),
            ("--mail=x", "could be --mail-type or --mail-user"),
            ("--hold=1", "takes no value"),
            ("--time", "needs a value"),
            ("-Z", "no option -Z"),
            ("–time=5", "is no option"),
        ] {
            let (number, why) = read(&format!("#!/bin/sh\n#SBATCH {line}\n")).unwrap_err();
            assert!(number == 2 && why.contains(said), "{line}: {number} {why}");
        }
    }
}
