//! The one line of a log that best says why its program failed.

#[cfg(test)]
mod tests;

use std::{ops::Range, path::Path};

use crate::{notice::printable, tail};

/// Enough to reach past a long backtrace and a launcher's report.
const BYTES_READ: u64 = 64 * 1024;
/// An error is taken for the reason if fewer than this many other lines follow it.
const LINES_AFTER: usize = 12;
const MAX_LETTERS: usize = 300;
/// How many lines a banner of mpirun's, or a Python warning, is taken to have at most.
const MAX_BLOCK_LINES: usize = 40;
/// The lengths of the dashed lines around Open MPI's messages.
const BANNER_WIDTHS: [usize; 2] = [74, 55];
const TRACEBACK: &str = "Traceback (most recent call last):";

/// How well a line explains a failure.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Plain,
    /// It says that another process has died, whose own error is better.
    Consequence,
    Error,
}

/// The line within `part` of a file, if it has one and can be read.
pub fn read(path: &Path, part: Range<u64>) -> Option<String> {
    let text = tail::last_bytes(path, part, BYTES_READ)?;
    // Where the reading began in the middle of a line, that line could be mistaken for another.
    let is_cut = text.len() as u64 >= BYTES_READ;
    choose(if is_cut { &text[text.find(['\n', '\r'])?..] } else { &text })
}

/// The last error near the end of the log, or else its last line that is not noise.
/// It is short, and has no control characters.
fn choose(log: &str) -> Option<String> {
    let log = without_escapes(log);
    let lines: Vec<&str> = log.lines().map(|line| without_rank(without_bar(line))).collect();
    let mut plain = 0;
    let near_the_end = telling_lines(&lines).into_iter().rev().take_while(|(kind, _)| {
        plain += usize::from(*kind == Kind::Plain);
        plain < LINES_AFTER
    });
    let (_, line) =
        near_the_end.reduce(|best, other| if other.0 > best.0 { other } else { best })?;
    let mut line = printable(&line.trim().replace('\t', " "));
    if let Some((end, _)) = line.char_indices().nth(MAX_LETTERS) {
        line.replace_range(end.., "…");
    }
    Some(line)
}

fn telling_lines(lines: &[&str]) -> Vec<(Kind, String)> {
    let (mut telling, mut rest) = (Vec::new(), lines);
    let (mut is_in_traceback, mut is_ignored) = (false, false);
    while let [line, after @ ..] = rest {
        rest = after;
        let next = after.first().map(|next| next.trim());
        let next = next.filter(|next| !is_noise(next) && !next.ends_with(TRACEBACK));
        if line.ends_with(TRACEBACK) {
            is_in_traceback = true;
        } else if line.starts_with("Exception ignored ") {
            // Python reports these as it shuts down, and they do not change its exit code.
            is_ignored = true;
        } else if line.starts_with("torch.") && line.contains(".ChildFailedError:") {
            let report = &after[..report_length(after)];
            telling.extend(fatal_signal(report).map(|line| (Kind::Consequence, line.into())));
            (is_in_traceback, rest) = (false, &after[report.len()..]);
        } else if let Some(length) = banner_length(line, after).or(warning_length(line, after)) {
            rest = &after[length..];
        } else if let Some(message) = indented_error(line) {
            is_in_traceback = false;
            telling.push((Kind::Error, message.into()));
        } else if line.starts_with(char::is_whitespace) || is_noise(line) {
            continue;
        } else if line.starts_with("thread '") && line.contains(" panicked at ") {
            let message = next.filter(|_| line.ends_with(':'));
            telling.push((Kind::Error, message.unwrap_or(line).into()));
            rest = &after[usize::from(message.is_some())..];
        } else if is_in_traceback && is_exception(line) || is_error(line) {
            // What a colon announces is on the next line.
            let detail = next.filter(|_| line.ends_with(':'));
            let text = detail.map_or(line.to_string(), |detail| format!("{line} {detail}"));
            let kind = if is_about_a_peer(&text) { Kind::Consequence } else { Kind::Error };
            telling.extend((!is_ignored).then_some((kind, text)));
            (is_in_traceback, is_ignored) = (false, false);
        } else {
            telling.push((Kind::Plain, line.to_string()));
        }
    }
    telling
}

/// Removes a terminal's colours, cursor movements and links.
fn without_escapes(text: &str) -> String {
    let mut pieces = text.split('\x1b');
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |all, piece| {
        all + match piece.split_at_checked(1) {
            Some(("[", rest)) => {
                let rest = rest.trim_start_matches(|letter| matches!(letter, ' '..='?'));
                rest.strip_prefix(|letter| matches!(letter, '@'..='~')).unwrap_or(rest)
            }
            Some(("]", rest)) => rest.find(['\x07', '\n']).map_or("", |end| &rest[end..]),
            Some(("\\", rest)) => rest,
            _ => piece,
        }
        .trim_start_matches('\x07')
    })
}

/// What a line says besides the progress bar that was redrawn on it.
fn without_bar(line: &str) -> &str {
    let Some((before, last)) = line.trim_end_matches('\r').rsplit_once('\r') else {
        return if line.ends_with('\r') { "" } else { line.trim_end() };
    };
    let was_wiped =
        before.rsplit('\r').next().is_some_and(|it| !it.is_empty() && it.trim().is_empty());
    match after_tqdm(last) {
        Some(rest) => rest.trim(),
        None if was_wiped || last.ends_with(TRACEBACK) || is_error(last) => last.trim_end(),
        None => "",
    }
}

/// What follows a bar that ends like `[00:01<00:09, 2.5it/s]`. A bar has no newline after it.
fn after_tqdm(text: &str) -> Option<&str> {
    let is_clock = |rest: &str| {
        let minutes = rest.trim_start_matches(|letter: char| letter.is_ascii_digit());
        minutes.len() < rest.len() && minutes.starts_with(':')
    };
    let start = text.match_indices('[').map(|(at, _)| at).find(|at| is_clock(&text[at + 1..]))?;
    let mut depth = 0;
    let (inside, rest) = text[start..].split_once(|letter| {
        depth += i32::from(letter == '[') - i32::from(letter == ']');
        depth == 0
    })?;
    (inside.contains("/s") || inside.contains("s/")).then_some(rest)
}

/// PyTorch puts `[rank1]: ` before a traceback's lines, and `torchrun --tee` puts `[default1]:`.
fn without_rank(line: &str) -> &str {
    ["[default", "[rank"].into_iter().fold(line, |line, start| {
        let number = line.strip_prefix(start).unwrap_or_default();
        let rest = number.trim_start_matches(|letter: char| letter.is_ascii_digit());
        rest.strip_prefix("]:").map_or(line, |rest| rest.strip_prefix(' ').unwrap_or(rest))
    })
}

/// True for what launchers, loggers and runtimes print whatever the reason was.
fn is_noise(line: &str) -> bool {
    const STARTS: [&str; 14] = [
        "sendoff: ",
        "srun: ",
        "slurmstepd",
        "error: *** JOB ",
        "error: *** STEP ",
        "wandb:",
        "ERROR conda.cli.main_run",
        "stack backtrace:",
        "Stack backtrace:",
        "note: ",
        "warning:",
        "Warning:",
        "WARNING",
        "Current thread 0x",
    ];
    const PARTS: [&str; 6] = [
        "resource_tracker:",
        "destroy_process_group() was not called",
        "torch/distributed/elastic/",
        "torch.distributed.elastic.multiprocessing.api:",
        "sent help message",
        "orte_base_help_aggregate",
    ];
    let stamped = line.strip_prefix("[2").and_then(|rest| rest.split_once("] "));
    let line = stamped.map_or(line, |(_, rest)| rest);
    // PyTorch's own notices begin with a level and a date, as in `W1230 05:42:31`.
    let date =
        line.trim_start_matches('[').strip_prefix(['W', 'I']).and_then(|it| it.split_once(' '));
    !line.contains(char::is_alphanumeric)
        || date.is_some_and(|(date, _)| matches!(date.len(), 3 | 4) && is_number(date))
        // Slurm says in this way that a step's program is missing.
        || STARTS.iter().any(|start| line.starts_with(start)) && !line.contains(" execve(): ")
        || PARTS.iter().any(|part| line.contains(part))
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// True for a name alone or before a colon, which is how a Python traceback ends.
fn is_exception(line: &str) -> bool {
    let name = line.split_once(": ").map_or(line.trim_end_matches(':'), |(name, _)| name);
    name.starts_with(|letter: char| letter.is_alphabetic() || letter == '_')
        && name.chars().all(|letter| letter.is_alphanumeric() || "_.<>".contains(letter))
}

/// True for a line that calls itself an error. A measurement, as in `test error: 0.3`, does not.
fn is_error(line: &str) -> bool {
    const STARTS: [&str; 4] = ["Error in ", "Fatal ", "fatal error", "ERROR"];
    let mut begins_a_part = true;
    let names_an_error = |word: &str| {
        let is_first = std::mem::replace(&mut begins_a_part, word.ends_with([':', ']']));
        let is_class = |name: &str| name.ends_with("Error") || name.ends_with("Exception");
        match word.strip_suffix(':') {
            Some("error" | "Error" | "fatal" | "panic") => is_first,
            Some(name) if is_class(name) => true,
            _ => matches!(word.trim_matches(['[', ']', ':']), "ERROR" | "FATAL" | "CRITICAL"),
        }
    };
    STARTS.iter().any(|start| line.starts_with(start))
        || line.split_whitespace().take(8).any(names_an_error)
}

fn is_about_a_peer(error: &str) -> bool {
    const PARTS: [&str; 4] = [
        "Connection closed by peer",
        "Connection reset by peer",
        "Connection closed by remote peer",
        "remote process exited",
    ];
    PARTS.iter().any(|part| error.contains(part))
}

/// The message of an uncaught C++ exception, or a member of a Python exception group.
fn indented_error(line: &str) -> Option<&str> {
    let line = line.strip_prefix("  ")?.trim_start();
    let member = line.strip_prefix("| ").filter(|it| is_exception(it) && is_error(it));
    member.or(line.strip_prefix("what():")).filter(|message| !message.is_empty())
}

/// How many lines follow in the banner of mpirun's that `line` opens, if it opens one.
fn banner_length(line: &str, after: &[&str]) -> Option<usize> {
    let is_rule = BANNER_WIDTHS.contains(&line.len()) && line.bytes().all(|byte| byte == b'-');
    let mut block = after.iter().take(if is_rule { MAX_BLOCK_LINES } else { 0 });
    block.position(|other| *other == line).map(|closing| closing + 1)
}

/// How many lines follow in the Python warning that `line` begins, if it begins one.
fn warning_length(line: &str, after: &[&str]) -> Option<usize> {
    // Lightning leaves out the category, and keeps only `file.py:12: `.
    let is_warning = |line: &str| {
        let Some((place, text)) = line.split_once(": ") else { return false };
        let Some((file, number)) = place.rsplit_once(':') else { return false };
        let has_category = text.split_once(": ").is_some_and(|(it, _)| it.ends_with("Warning"));
        is_number(number) && (has_category || file.ends_with(".py") && !is_error(line))
    };
    is_warning(line).then(|| {
        // Only the indented call that gave the warning shows where its text ends.
        let ends_the_text = |it: &&str| it.starts_with(' ') || is_warning(it) || is_error(it);
        let end = after.iter().take(MAX_BLOCK_LINES).position(ends_the_text);
        end.filter(|at| after[*at].starts_with(' ') && after[*at].contains("warn")).unwrap_or(0)
    })
}

/// The length of torchrun's report, which stands between two lines of `=`.
fn report_length(lines: &[&str]) -> usize {
    let mut rules = lines.iter().enumerate().filter(|(_, line)| line.starts_with("====="));
    match rules.next() {
        Some((0, _)) => rules.next().map_or(lines.len(), |(closing, _)| closing + 1),
        _ => 0,
    }
}

/// The signal that killed the first of torchrun's workers to fail, which printed nothing itself.
fn fatal_signal<'a>(report: &[&'a str]) -> Option<&'a str> {
    let cause = report.iter().skip_while(|line| !line.starts_with("Root Cause"));
    let mut said = cause.filter_map(|line| line.trim().strip_prefix("traceback : "));
    said.find(|text| text.starts_with("Signal "))
}
