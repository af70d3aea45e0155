//! Seeded mutations. `SENDOFF_CASES` sets how many each test tries.

use std::{collections::BTreeSet, fs};

use fastrand::Rng;
use sendoff_store::{JobId, PackedRun, Selection, codec::decode};
use serde::de::IgnoredAny;

use crate::{
    samples::{self, CODECS},
    values::{Tree, WRAPPERS, encoded},
};

/// serde reserves up to 1 MiB for each collection that it is inside.
const MOST_BYTES: u64 = 8 << 20;

fn cases(mut case: impl FnMut(&mut Rng)) {
    sendoff_testing::cases(1000, |random| {
        let peak = sendoff_testing::peak_bytes(|| case(random));
        assert!(peak <= MOST_BYTES, "it held {peak} bytes");
    });
}

fn edge(random: &mut Rng) -> u64 {
    let near = [0, 64, 16_384, 1 << 31, 1 << 32, 1 << 63][random.usize(..6)];
    u64::wrapping_add_signed(near, random.i64(-3..4))
}

fn mutate(random: &mut Rng, whole: &[u8]) -> Vec<u8> {
    let mut bytes = whole.to_vec();
    for _ in 0..random.u8(1..4) {
        let at = random.usize(..=bytes.len());
        let end = |length: usize| (at + length).min(bytes.len());
        let (until, new) = match random.u8(..7) {
            0 => (end(1), vec![random.u8(..)]),
            1 => (end(random.usize(..40)), Vec::new()),
            2 => (at, bytes[at..end(random.usize(..40))].repeat(random.usize(1..300))),
            3 => (end(4), edge(random).to_le_bytes()[..4].to_vec()),
            4 => (end(8), edge(random).to_le_bytes().to_vec()),
            5 => (end(1), edge(random).to_string().into_bytes()),
            // The markers of long lengths, in either codec.
            _ => (end(1), vec![[0xc6, 0xc9, 0xdb, 0xdd, 0xdf, 0xfc, 0xfd][random.usize(..7)]]),
        };
        bytes.splice(at..until, new);
    }
    bytes
}

#[test]
fn a_mutated_file_gives_nothing_that_was_not_written() {
    let dir = tempfile::tempdir().unwrap();
    let samples = samples::all(dir.path());
    let truths: Vec<_> =
        samples.iter().map(|it| (fs::read(&it.path).unwrap(), it.read())).collect();
    cases(|random| {
        let at = random.usize(..samples.len());
        let (sample, (whole, truth)) = (&samples[at], &truths[at]);
        let mutated = mutate(random, whole);
        sample.set(&mutated);
        let facts = sample.read();
        sample.set(whole);
        // JSON that has lost its checksum is read unchecked.
        let is_checked =
            !whole.starts_with(b"{\n") || mutated.ends_with(&whole[whole.len() - 23..]);
        assert!(!is_checked || facts.iter().all(|(name, fact)| truth.get(name) == Some(fact)));
    });
}

/// Mutates a file behind its checksums, and makes them right again.
fn forge(random: &mut Rng, whole: &[u8], is_records: bool) -> Vec<u8> {
    let crc = |parts: &[&[u8]]| crc32fast::hash(&parts.concat());
    let mut maybe = |part: &[u8]| if random.bool() { mutate(random, part) } else { part.to_vec() };
    let length_at = |at: usize| u32::from_le_bytes(whole[at..at + 4].try_into().unwrap()) as usize;
    let mut forged = Vec::new();
    if whole.starts_with(b"{\"crc\"") {
        for line in whole.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()) {
            let json = maybe(&line[23..line.len() - 1]);
            let head = format!("{{\"crc\":\"{:08x}\",\"is\":", crc(&[&json]));
            forged.extend([head.as_bytes(), &json, b"}\n"].concat());
        }
    } else if whole.starts_with(b"{") {
        forged = [&maybe(&whole[..whole.len() - 24])[..], b"}"].concat();
    } else if is_records {
        forged.extend(&whole[..12]);
        let mut at = 12;
        while at < whole.len() {
            let payload = maybe(&whole[at + 8..][..length_at(at)]);
            let length = (payload.len() as u32).to_le_bytes();
            forged
                .extend([&length[..], &crc(&[&length, &payload]).to_le_bytes(), &payload].concat());
            at += 8 + length_at(at);
        }
    } else {
        let (label, body) = whole[32..].split_at(length_at(12));
        let (label, body) = (maybe(label), maybe(body));
        forged.extend([&whole[..12], &(label.len() as u32).to_le_bytes()].concat());
        forged.extend(
            [&(body.len() as u64).to_le_bytes()[..], &crc(&[&body]).to_le_bytes()].concat(),
        );
        forged.extend([&crc(&[&forged, &label]).to_le_bytes()[..], &label, &body].concat());
    }
    forged
}

#[test]
fn a_file_with_sound_checksums_and_wild_content_is_read_or_refused() {
    let dir = tempfile::tempdir().unwrap();
    let mut samples = samples::all(dir.path());
    samples.retain(|sample| !sample.path.ends_with("inputs.index"));
    let (mut read, mut tried) = (BTreeSet::new(), 0);
    cases(|random| {
        let sample = &samples[random.usize(..samples.len())];
        let whole = fs::read(&sample.path).unwrap();
        let is_records = ["inputs", "0.1"].iter().any(|name| sample.path.ends_with(name));
        sample.set(&forge(random, &whole, is_records));
        tried += 1;
        read.extend((!sample.read().is_empty()).then_some(&sample.path));
        sample.set(&whole);
    });
    assert!(
        tried < 500 || read.len() == samples.len(),
        "some forgeries never pass their checksums"
    );
}

fn tree(random: &mut Rng) -> Tree {
    let leaf = match random.u8(..7) {
        0 => Tree::Bare,
        1 => Tree::Text(random.char(..).to_string().repeat(random.usize(..50))),
        2 => Tree::Bytes(vec![random.u8(..); random.usize(..300)].into()),
        3 => Tree::Number(random.i128(..) >> random.u8(..128)),
        4 => Tree::Letter(random.char(..)),
        5 => Tree::Unit(crate::values::Unit),
        _ => Tree::List(vec![tree(random), tree(random)]),
    };
    (0..random.u8(..5)).fold(leaf, |tree, _| WRAPPERS[random.usize(..WRAPPERS.len())].0(tree))
}

#[test]
fn values_come_back_and_mutated_ones_decode_soundly_or_not_at_all() {
    cases(|random| {
        let (codec, value) = (CODECS[random.usize(..CODECS.len())], tree(random));
        let bytes = encoded(codec, &value).unwrap();
        assert_eq!(decode(codec, &bytes[..]), Ok(value));
        let mutated = &mutate(random, &bytes)[..];
        if let Ok(other) = decode::<Tree>(codec, mutated) {
            assert_eq!(decode(codec, &encoded(codec, &other).unwrap()[..]), Ok(other));
        }
        let _ = decode::<serde_json::Value>(codec, mutated);
        let _ = decode::<IgnoredAny>(codec, mutated);
    });
}

#[test]
fn text_that_is_taken_for_an_id_prints_as_one() {
    cases(|random| {
        let text = mutate(random, b"dcq3xk7m2a_17");
        if let Ok(id) = String::from_utf8_lossy(&text).parse::<JobId>() {
            assert_eq!(id.to_string().parse::<JobId>().unwrap(), id);
            let whole = id.whole().to_string();
            assert!(whole.len() == 10 && whole.bytes().all(|byte| byte.is_ascii_alphanumeric()));
        }
    });
}

#[test]
fn any_spans_make_a_selection_whose_positions_agree() {
    cases(|random| {
        let spans: Vec<_> = (0..random.u8(..6)).map(|_| (edge(random), edge(random))).collect();
        let selection = Selection::from(spans);
        let text = serde_json::to_string(&selection).unwrap();
        assert_eq!(serde_json::from_str::<Selection>(&text).unwrap(), selection);
        let number = edge(random);
        assert_eq!(selection.get(number).is_some(), number < selection.len());
        assert!(
            selection.get(number).is_none_or(|index| selection.position(index) == Some(number))
        );
        assert!(selection.position(number).is_none_or(|at| selection.get(at) == Some(number)));
    });
}

#[test]
fn any_cut_into_ranges_covers_every_item() {
    cases(|random| {
        let (len, slots) = (random.u64(..3000), edge(random));
        let ends = PackedRun::cut(len, slots);
        assert!(ends.is_sorted_by(|a, b| a < b) && ends.last().copied().unwrap_or(0) == len);
    });
}
