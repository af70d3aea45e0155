//! The bounds on a value, in both codecs.

use std::collections::BTreeMap;

use sendoff_store::{
    Codec,
    codec::{decode, encode},
};
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_bytes::ByteBuf;

use crate::samples::CODECS;

/// Nests in every way that serde has.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Tree {
    Bare,
    Text(String),
    Bytes(ByteBuf),
    Number(i128),
    Letter(char),
    Unit(Unit),
    Newtype(Box<Tree>),
    Wrapped(Wrapped),
    Pair(u8, Box<Tree>),
    Named { maybe: Option<Box<Tree>> },
    List(Vec<Tree>),
    Keys(BTreeMap<Tree, bool>),
    Values(BTreeMap<u64, Tree>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Unit;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Wrapped(Box<Tree>);

type Wrapper = fn(Tree) -> Tree;

/// Each with the levels that it adds.
pub const WRAPPERS: [(Wrapper, usize); 7] = [
    (|tree| Tree::Newtype(tree.into()), 1),
    (|tree| Tree::Wrapped(Wrapped(tree.into())), 2),
    (|tree| Tree::Pair(1, tree.into()), 2),
    (|tree| Tree::Named { maybe: Some(tree.into()) }, 2),
    (|tree| Tree::List(vec![tree]), 2),
    (|tree| Tree::Keys([(tree, true)].into()), 2),
    (|tree| Tree::Values([(300, tree)].into()), 2),
];

pub fn encoded(codec: Codec, value: &impl Serialize) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    encode(codec, value, &mut bytes).map(|()| bytes)
}

#[test]
fn what_encodes_decodes_and_one_level_more_does_not_encode() {
    for (&codec, (wrap, levels)) in CODECS.iter().flat_map(|codec| WRAPPERS.map(|way| (codec, way)))
    {
        let deepest = (0..256 / levels).fold(Tree::Bare, |tree, _| wrap(tree));
        let bytes = encoded(codec, &deepest).unwrap();
        assert_eq!(decode::<Tree>(codec, &bytes[..]).unwrap(), deepest);
        assert!(codec == Codec::Bincode || decode::<IgnoredAny>(codec, &bytes[..]).is_ok());
        assert!(encoded(codec, &[deepest]).unwrap_err().contains("256 levels"));
    }
}

#[test]
fn endless_nesting_does_not_overflow_the_stack() {
    for (&codec, (wrap, _)) in CODECS.iter().flat_map(|codec| WRAPPERS.map(|way| (codec, way))) {
        let [bare, once] =
            [Tree::Bare, wrap(Tree::Bare)].map(|tree| encoded(codec, &tree).unwrap());
        let opening = once.windows(bare.len()).rposition(|window| window == bare).unwrap();
        let refusal = decode::<Tree>(codec, &once[..opening].repeat(100_000)[..]).unwrap_err();
        assert!(refusal.contains("256 levels"), "{codec:?}: {refusal}");
    }
}

#[test]
fn a_type_that_nests_without_reading_does_not_overflow_the_stack() {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Chain(Option<Box<Chain>>);
    assert!(decode::<Chain>(Codec::MessagePack, &[7][..]).unwrap_err().contains("256 levels"));
}

#[test]
#[cfg(feature = "bincode")]
fn bincode_is_as_its_own_crate_writes_it() {
    let tree = Tree::List(vec![Tree::Text("é".repeat(40_000)), Tree::Bytes(vec![9; 300].into())]);
    let bytes = bincode::serde::encode_to_vec(&tree, bincode::config::standard()).unwrap();
    assert_eq!(encoded(Codec::Bincode, &tree).unwrap(), bytes);
    assert_eq!(decode::<Tree>(Codec::Bincode, &bytes[..]).unwrap(), tree);
}
