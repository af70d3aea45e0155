//! What all pictures share. They have no style sheet and no ids, since a notebook puts them into one page.

use crate::output::one_line;

pub const GREY: &str = "#555";

/// Escapes text for XML, and cuts it to a length.
pub fn escape(text: &str, most: usize) -> String {
    let text = one_line(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    let text = console::truncate_str(&text, most, "…");
    // A combining letter has no width, so a cut by width alone bounds nothing.
    let text: String = text.chars().take(4 * most).collect();
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// A whole document, whose left edge is at `edge`.
pub fn document(edge: f64, width: f64, height: f64, body: &str) -> String {
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
         viewBox=\"{edge} 0 {width} {height}\" font-family=\"sans-serif\" font-size=\"11\">\n\
         <rect x=\"{edge}\" width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{body}</svg>\n"
    )
}

pub fn text(x: f64, y: f64, attributes: &str, escaped: &str) -> String {
    format!("<text x=\"{x:.0}\" y=\"{y:.0}\" {attributes}>{escaped}</text>\n")
}
