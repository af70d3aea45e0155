//! docs/options.md says what the table of options says.

use std::collections::BTreeMap;

use sendoff_options::{OPTIONS, Settings, Support};

/// For each option that the first cell of a table's row names, the other cells of that row.
fn rows(text: &str) -> BTreeMap<&str, Vec<&str>> {
    let mut found = BTreeMap::new();
    for line in text.lines().filter(|line| line.starts_with("| `")) {
        let mut cells = line.trim_matches('|').split('|').map(str::trim);
        for quoted in cells.next().unwrap().split('`').skip(1).step_by(2) {
            let name = quoted.split('(').next().unwrap();
            assert!(found.insert(name, cells.clone().collect()).is_none(), "{name} is there twice");
        }
    }
    found
}

fn word(support: &Support) -> &'static str {
    match support {
        Support::Honour => "yes",
        Support::Update => "updatable",
        Support::Ignore => "notice",
        Support::Unused => "unused",
        Support::Refuse => "refused",
        Support::Forbid => "always refused",
    }
}

#[test]
fn the_page_describes_every_option_and_what_each_back_end_does_with_it() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/options.md");
    let page = std::fs::read_to_string(path).unwrap();
    let (meanings, support) = page.split_once("\n## On each back end\n").unwrap();
    let (meanings, support) = (rows(meanings), rows(support));

    let mut names = Settings::NAMES.to_vec();
    names.sort_unstable();
    assert_eq!(Vec::from_iter(meanings.into_keys()), names, "give each option one row");
    assert_eq!(Vec::from_iter(support.keys().copied()), names, "list each under the back ends");
    for row in OPTIONS {
        assert_eq!(support[row.name], Vec::from_iter(row.support.iter().map(word)), "{}", row.name);
    }
}
