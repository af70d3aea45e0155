//! Columns that line up. Each row is one line, for grep and awk.

use console::{Alignment, Term, measure_text_width, pad_str, style, truncate_str};

use crate::{Result, output};

const GAP: &str = "  ";
/// A column of free text is not cut to less than this to fit a terminal.
const NARROWEST: usize = 12;

/// Prints rows under a header. On a terminal, the columns that are `elastic` are cut to fit.
pub fn print<const N: usize>(
    header: [&str; N],
    rows: &[[String; N]],
    elastic: &[usize],
) -> Result<()> {
    let room = Term::stdout().size_checked().map(|(_, columns)| columns.into());
    lay_out(header, rows, elastic, room).into_iter().try_for_each(output::line)
}

fn lay_out<const N: usize>(
    header: [&str; N],
    rows: &[[String; N]],
    elastic: &[usize],
    room: Option<usize>,
) -> Vec<String> {
    let header = header.map(|name| style(name).bold().to_string());
    let all = || std::iter::once(&header).chain(rows);
    let mut widths: [usize; N] =
        std::array::from_fn(|at| all().map(|row| measure_text_width(&row[at])).max().unwrap_or(0));
    let whole = widths.iter().sum::<usize>() + GAP.len() * (N - 1);
    for _ in room.unwrap_or(whole)..whole {
        match elastic.iter().max_by_key(|at| widths[**at]) {
            Some(&widest) if widths[widest] > NARROWEST => widths[widest] -= 1,
            _ => break,
        }
    }
    let fit = |(cell, width): (&String, usize)| {
        let cut = (measure_text_width(cell) > width).then(|| truncate_str(cell, width, "…"));
        pad_str(cut.as_deref().unwrap_or(cell), width, Alignment::Left, None).into_owned()
    };
    all()
        .map(|row| row.iter().zip(widths).map(fit).collect::<Vec<_>>().join(GAP).trim_end().into())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_letters_line_up_and_only_free_text_is_cut() {
        let rows =
            [["日本語", "a note that goes on and on"], ["x", ""]].map(|row| row.map(String::from));
        let plain = |room| -> Vec<String> {
            let lines = lay_out(["ID", "NOTE"], &rows, &[1], room);
            lines.iter().map(|line| console::strip_ansi_codes(line).into()).collect()
        };
        assert_eq!(plain(None), ["ID      NOTE", "日本語  a note that goes on and on", "x"]);
        assert_eq!(plain(Some(22))[1], "日本語  a note that g…");
        assert_eq!(plain(Some(1))[1], "日本語  a note that…");
    }
}
