//! Reading the decimal numbers in times and sizes.

pub fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Splits off the digits and points at the start of `text`.
pub fn split_number(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()))
}

/// Multiplies a decimal number by `unit` without a float. The result is rounded up, and saturates.
pub fn scale(number: &str, unit: u64) -> Option<u128> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, "0"));
    if number.is_empty() || !is_digits(fraction) || !(whole.is_empty() || is_digits(whole)) {
        return None;
    }
    let digit = |byte: u8| u128::from(byte - b'0');
    let unit = u128::from(unit);
    let whole =
        whole.bytes().fold(0_u128, |sum, byte| sum.saturating_mul(10).saturating_add(digit(byte)));
    let fraction =
        fraction.bytes().rev().fold(0, |sum: u128, byte| (sum + digit(byte) * unit).div_ceil(10));
    Some(whole.saturating_mul(unit).saturating_add(fraction))
}
