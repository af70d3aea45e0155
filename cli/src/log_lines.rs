//! Cutting a log into lines as it grows, where progress bars redraw a line with `\r`.

use std::borrow::Cow;

/// A line is given in parts beyond this, so that a log without newlines does not fill memory.
const MAX_LINE_BYTES: usize = 1 << 20;
const MAX_BAR_LETTERS: usize = 500;
/// tqdm draws a nested bar by going down with newlines, and back up with this for each.
const CURSOR_UP: &[u8] = b"\x1b[A";

#[derive(Default)]
pub struct LogLines {
    /// The start of a line whose end has not been written.
    unfinished: Vec<u8>,
    /// The nested bar that was drawn last, until a line follows it.
    nested_bar: Option<String>,
    /// How many more newlines only lead back down to that bar.
    rows_up: usize,
}

impl LogLines {
    /// The lines that `bytes` complete, as they were written. `is_last` completes the last one too.
    pub fn push(&mut self, bytes: &[u8], is_last: bool) -> Vec<Vec<u8>> {
        let mut lines = Vec::new();
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            let ended = piece.strip_suffix(b"\n");
            self.unfinished.extend(ended.unwrap_or(piece));
            lines.extend(ended.map(|_| std::mem::take(&mut self.unfinished)));
        }
        if is_last && !self.unfinished.is_empty() || self.unfinished.len() > MAX_LINE_BYTES {
            lines.push(std::mem::take(&mut self.unfinished));
        }
        lines
    }

    /// Takes each line from [`push`](Self::push) in turn, and gives what a terminal would leave of it.
    /// It is `None` for a line that only redraws a nested bar.
    pub fn settle<'a>(&mut self, line: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        if line.is_empty() && self.rows_up > 0 {
            self.rows_up -= 1;
            return None;
        }
        (self.nested_bar, self.rows_up) = (None, 0);
        // A `\r` before the newline overwrites nothing.
        if !line.strip_suffix(b"\r").unwrap_or(line).contains(&b'\r') {
            return Some(line.into());
        }
        let drawn = &line[last_drawn(line)..];
        match drawn.rchunks(CURSOR_UP.len()).take_while(|end| *end == CURSOR_UP).count() {
            0 => Some(plain(drawn).into_bytes().into()),
            rows => {
                (self.nested_bar, self.rows_up) = (Some(plain(drawn)), rows - 1);
                None
            }
        }
    }

    /// Drops what has been drawn over in the unfinished line, which [`settle`](Self::settle) would drop.
    pub fn forget_overwritten(&mut self) {
        self.unfinished.drain(..last_drawn(&self.unfinished).saturating_sub(1));
        self.unfinished.shrink_to(2 * self.unfinished.len());
    }

    /// The latest state of the line that is being redrawn, if one is.
    pub fn bar(&self) -> Option<String> {
        let line = &self.unfinished;
        let drawn = line.contains(&b'\r').then(|| plain(&line[last_drawn(line)..]));
        let bar = drawn.or_else(|| self.nested_bar.clone())?;
        (!bar.is_empty()).then(|| bar.chars().take(MAX_BAR_LETTERS).collect())
    }
}

/// Where the text begins that was drawn last. A `\r` at the end has not drawn anything yet.
fn last_drawn(line: &[u8]) -> usize {
    let end = line.iter().rposition(|byte| *byte != b'\r').unwrap_or(0);
    line[..end].iter().rposition(|byte| *byte == b'\r').map_or(0, |at| at + 1)
}

/// A bar also moves the cursor and erases, which would reach its label and other items' lines.
fn plain(drawn: &[u8]) -> String {
    let mut text = console::strip_ansi_codes(&String::from_utf8_lossy(drawn)).into_owned();
    text.retain(|letter| letter == '\t' || !letter.is_control());
    text.trim_end().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The settled lines and the bar after `log`, which must not depend on how it is cut into reads.
    fn shown(log: &str) -> (Vec<String>, Option<String>) {
        let [whole, bytewise] = [log.len(), 1].map(|size| {
            let (mut lines, mut settled) = (LogLines::default(), Vec::new());
            for bytes in log.as_bytes().chunks(size) {
                for line in lines.push(bytes, false) {
                    settled.extend(
                        lines.settle(&line).map(|it| String::from_utf8(it.into()).unwrap()),
                    );
                }
                lines.forget_overwritten();
            }
            (settled, lines.bar())
        });
        assert_eq!(whole, bytewise);
        whole
    }

    #[test]
    fn a_redrawn_line_is_a_bar_until_it_ends() {
        for (log, lines, bar) in [
            ("a\n\nb", &["a", ""][..], None),
            ("\x1b[31ma\x1b[0m\r\n", &["\x1b[31ma\x1b[0m\r"], None),
            ("a\n\r1/3\r2/3 █", &["a"], Some("2/3 █")),
            ("1/3\r2/3\r", &[], Some("2/3")),
            ("\r1/3\x08\x08\r\x1b[2K2/3", &[], Some("2/3")),
            ("\r1/3\r3/3\n", &["3/3"], None),
            ("1/3\r3/3\r\n", &["3/3"], None),
            ("\r1/3\r   \r", &[], None),
            ("\r1/3\r   \rsaved\n\r1/3", &["saved"], Some("1/3")),
        ] {
            let (settled, drawn) = shown(log);
            assert_eq!(
                (settled, drawn.as_deref()),
                (lines.iter().map(|it| it.to_string()).collect(), bar)
            );
        }
    }

    #[test]
    fn a_nested_bar_prints_no_lines() {
        let log = "\repoch 0\n\r1/3\x1b[A\n\r2/3\x1b[A\n";
        assert_eq!(shown(log), (vec!["epoch 0".into()], Some("2/3".into())));
        assert_eq!(shown("\r1/3\x1b[A\x1b[A\n\n\r2/3\x1b[A\x1b[A"), (vec![], Some("2/3".into())));
    }

    #[test]
    fn memory_is_bounded_with_or_without_redrawing() {
        let mut lines = LogLines::default();
        for _ in 0..10 {
            assert!(lines.push(&b"\r1/3".repeat(100_000), false).is_empty());
            lines.forget_overwritten();
            assert!(lines.unfinished.capacity() < 100);
        }
        assert_eq!(lines.push(b"", true), [b"\r1/3"]);
        assert_eq!(lines.push(&vec![b'x'; MAX_LINE_BYTES + 1], false).len(), 1);
    }
}
