//! Numbers that JSON has no form for. They are text, which keeps them apart from null.

use std::borrow::Cow;

use serde_json::Value;

/// Python's `float`, JavaScript's `Number`, Rust's `parse` and pandas all read these names.
pub fn number(value: f64) -> Value {
    match value {
        f64::INFINITY => "Infinity".into(),
        f64::NEG_INFINITY => "-Infinity".into(),
        _ if value.is_nan() => "NaN".into(),
        _ => value.into(),
    }
}

/// The reverse of [`number`].
pub fn as_number(value: &Value) -> Option<f64> {
    let named = || value.as_str()?.parse().ok().filter(|number: &f64| !number.is_finite());
    value.as_f64().or_else(named)
}

/// Reads JSON in which a program has printed such numbers bare, as in `NaN`, `-inf` or `Infinity`.
pub fn parse(text: &[u8]) -> serde_json::Result<Value> {
    serde_json::from_slice(&quote_numbers(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)))
}

/// Puts the name of each bare number that is not finite in its place.
pub fn quote_numbers(text: &[u8]) -> Cow<'_, [u8]> {
    let is_in_word = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
    let (mut quoted, mut copied, mut at, mut is_in_text) = (Vec::new(), 0, 0, false);
    while let Some(&byte) = text.get(at) {
        let length = if is_in_text { 0 } else { text[at..].iter().take_while(is_in_word).count() };
        let word = str::from_utf8(&text[at..at + length]).unwrap_or_default();
        if let Some(value) = word.parse().ok().filter(|value: &f64| !value.is_finite()) {
            quoted.extend(&text[copied..at]);
            quoted.extend(number(value).to_string().bytes());
            copied = at + length;
        }
        at += length.max(1) + usize::from(is_in_text && byte == b'\\');
        is_in_text ^= byte == b'"';
    }
    if copied == 0 { text.into() } else { [&quoted, &text[copied..]].concat().into() }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_languages_spelling_is_read_and_text_is_left_alone() {
        let text =
            br#"[NaN, -nan, Infinity, -Infinity, +Inf, -inf, 1e999, null, 1.5, "\" NaN \\", nan]"#;
        let (up, down) = ("Infinity", "-Infinity");
        let expected = json!(["NaN", "NaN", up, down, up, down, up, null, 1.5, "\" NaN \\", "NaN"]);
        assert_eq!(parse(text).unwrap(), expected);
        assert!(parse(b"[nano]").is_err() && parse(b"\"open \\").is_err());
    }

    #[test]
    fn fuzz_the_text() {
        sendoff_testing::fuzz_bytes(&[br#"{"a\"": [NaN, -1e3, "inf"]}"#], 0, |bytes| {
            if let Ok(strict) = serde_json::from_slice::<Value>(bytes) {
                assert_eq!(parse(bytes).unwrap(), strict);
            } else {
                let _ = parse(bytes);
            }
        });
    }
}
