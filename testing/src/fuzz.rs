//! Feeding a parser damaged copies of what it usually reads.

use crate::{OnFailure, Rng, cases, pick, text};

const USUAL_CASES: u64 = 1000;
/// Long enough for memory that grows with the square of the input to show.
const LONG_BYTES: usize = 32 << 10;
/// What any parser may hold, beside so much for each byte that it was given.
const BASE_BYTES: u64 = 256 << 10;
const BYTES_PER_BYTE: u64 = 256;

const NUMBERS: &str = "0 1 -1 +1 007 255 256 65536 4000001 2147483648 4294967294 4294967295 4294967296 \
    9223372036854775807 18446744073709551615 340282366920938463463374607431768211456 1e308 1e999 0.5 NaN";
/// The ends of a byte's range, and MessagePack's marks for nesting and for 32-bit lengths.
const BYTES: [u8; 10] = [0, 0x7f, 0x80, 0x81, 0x91, 0xc6, 0xdb, 0xdd, 0xdf, 0xff];

/// The most that this thread had allocated at once during `work`.
pub fn peak_bytes(work: impl FnOnce()) -> u64 {
    allocation_counter::measure(work).bytes_max
}

/// `parse` must not panic, nor hold more than `allowance` bytes beyond what its input's size explains.
pub fn fuzz_bytes(samples: &[impl AsRef<[u8]>], allowance: u64, mut parse: impl FnMut(&[u8])) {
    let samples: Vec<&[u8]> = samples.iter().map(AsRef::as_ref).collect();
    cases(USUAL_CASES, |random| {
        let mut input = pick(random, &samples).to_vec();
        for _ in 0..pick(random, &[1, 1, 1, 2, 2, 3, 6]) {
            mutate(random, &mut input, &samples);
        }
        let start = &input[..input.len().min(1000)];
        let _hint = OnFailure(|| format!("{} bytes: {}", input.len(), start.escape_ascii()));
        let peak = peak_bytes(|| parse(&input));
        let most = allowance + BASE_BYTES + BYTES_PER_BYTE * input.len() as u64;
        assert!(peak <= most, "it held {peak} bytes, and may hold {most}");
    });
}

/// [`fuzz_bytes`] for a parser of text.
pub fn fuzz(samples: &[impl AsRef<[u8]>], allowance: u64, mut parse: impl FnMut(&str)) {
    fuzz_bytes(samples, allowance, |bytes| parse(&String::from_utf8_lossy(bytes)));
}

fn mutate(random: &mut Rng, input: &mut Vec<u8>, samples: &[&[u8]]) {
    let piece = |random: &mut Rng, of: &[u8]| {
        let (start, longest) = (random.usize(..=of.len()), pick(random, &[1, 4, 16, 200]));
        start..of.len().min(start + random.usize(..=longest))
    };
    let mut at = piece(random, input);
    let new: Vec<u8> = match random.u8(..100) {
        0..10 => Vec::new(),
        10..15 => {
            at.end = input.len();
            Vec::new()
        }
        15..25 => vec![random.u8(..)],
        25..35 => vec![pick(random, &BYTES); pick(random, &[1, 1, 4, 5])],
        35..50 => text(random).into(),
        50..70 => {
            let other = pick(random, samples);
            other[piece(random, other)].into()
        }
        70..90 => {
            at.start += input[at.start..].iter().position(u8::is_ascii_digit).unwrap_or(0);
            at.end = at.start + input[at.start..].iter().take_while(|b| b.is_ascii_digit()).count();
            pick(random, &NUMBERS.split(' ').collect::<Vec<_>>()).into()
        }
        90..98 => input[at.clone()].repeat(random.usize(2..5)),
        98 => input[at.clone()].repeat(LONG_BYTES / at.len().max(1)),
        // Numbered copies, so that names differ.
        _ => {
            let (before, after) = input[at.clone()].split_at(random.usize(..=at.len()));
            let copy = |number: usize| [before, number.to_string().as_bytes(), after].concat();
            (0..LONG_BYTES / (at.len() + 4)).flat_map(copy).collect()
        }
    };
    input.splice(at, new);
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    #[should_panic = "it held"]
    fn a_parser_that_trusts_a_length_is_caught() {
        fuzz(&["12"], 0, |text| {
            black_box(Vec::<u8>::with_capacity(text.parse::<usize>().unwrap_or(0).min(1 << 24)));
        });
    }
}
