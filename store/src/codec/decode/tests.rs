use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::*;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Tree<T> {
    Bare,
    Leaf(T),
    Pair(u128, T),
    Named { text: Option<Wrapped<T>>, bytes: ByteBuf },
    List(Vec<Tree<T>>),
    Map(BTreeMap<String, Tree<T>>),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Wrapped<T>(T);

fn tree(random: &mut fastrand::Rng, depth: u32, lengths: &[usize]) -> Tree<String> {
    let length = lengths[random.usize(..lengths.len())];
    let text = "x".repeat(length);
    let mut branches = || (0..3).map(|_| tree(random, depth - 1, lengths)).collect();
    match depth {
        2 => Tree::List(branches()),
        1 => Tree::Map(
            ["a", "b", "c"].map(String::from).into_iter().zip::<Vec<_>>(branches()).collect(),
        ),
        _ => match random.u8(..4) {
            0 => Tree::Bare,
            1 => Tree::Leaf(text),
            2 => Tree::Pair(random.u128(..), text),
            _ => Tree::Named {
                text: random.bool().then_some(Wrapped(text)),
                bytes: vec![LONG_STRING; length].into(),
            },
        },
    }
}

#[test]
fn it_agrees_with_rmp_serde_on_sound_and_damaged_values() {
    let mut random = fastrand::Rng::with_seed(3);
    for round in 0..400 {
        let lengths: &[usize] = if round % 10 == 0 { &[0, 65_535, 65_536] } else { &[0, 1, 40] };
        let value = tree(&mut random, 2, lengths);
        let mut bytes = rmp_serde::to_vec_named(&value).unwrap();
        assert_eq!(message_pack::<Tree<String>>(&bytes[..]).unwrap(), value);
        assert!(message_pack::<Tree<String>>(&bytes[..random.usize(..bytes.len())]).is_err());
        let at = random.usize(..bytes.len());
        bytes[at] = random.u8(..);
        let theirs = rmp_serde::from_read::<_, Tree<String>>(&bytes[..]);
        assert_eq!(message_pack(&bytes[..]).ok(), theirs.ok(), "round {round}");
    }
}

/// A string that decodes only if it is handed its buffer.
struct Kept;

impl<'de> Visitor<'de> for Kept {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a buffer to keep")
    }

    fn visit_str<E: Error>(self, _: &str) -> Result<Self, E> {
        Err(E::custom("it would have been copied"))
    }

    fn visit_string<E>(self, _: String) -> Result<Self, E> {
        Ok(Self)
    }
}

impl<'de> Deserialize<'de> for Kept {
    fn deserialize<D: Deserializer<'de>>(decoder: D) -> Result<Self, D::Error> {
        decoder.deserialize_string(Self)
    }
}

#[test]
fn a_long_string_is_handed_over_at_any_depth() {
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..5 {
        let bytes = rmp_serde::to_vec_named(&(tree(&mut random, 2, &[65_536]),)).unwrap();
        assert!(message_pack::<(Tree<Kept>,)>(&bytes[..]).is_ok());
        assert!(rmp_serde::from_read::<_, (Tree<Kept>,)>(&bytes[..]).is_err());
    }
}
