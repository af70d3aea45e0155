//! A damaged file gives less than was written, and never anything else.

use std::fs;

use sendoff_store::{Entry, ErrorKind, Journal, JournalWriter, files};

use crate::samples;

fn never_misleads(what: &str, damages: fn(&[u8]) -> Vec<Vec<u8>>) {
    let (dir, mut count) = (tempfile::tempdir().unwrap(), 0);
    for sample in samples::all(dir.path()) {
        let (whole, truth) = (fs::read(&sample.path).unwrap(), sample.read());
        let mut is_noticed = false;
        for (number, damaged) in damages(&whole).into_iter().enumerate() {
            sample.set(&damaged);
            let facts = sample.read();
            for (name, fact) in &facts {
                assert_eq!(
                    truth.get(name),
                    Some(fact),
                    "{what} {number} of {:?}: {name}",
                    sample.path
                );
            }
            (is_noticed, count) = (is_noticed || facts != truth, count + 1);
        }
        assert!(is_noticed, "{:?} is not read", sample.path);
        sample.set(&whole);
    }
    println!("{count} files, each with one {what}");
}

#[test]
fn a_cut_at_any_length() {
    never_misleads("cut", |whole| {
        (0..whole.len()).map(|length| whole[..length].to_vec()).collect()
    });
}

#[test]
fn a_flip_of_any_bit() {
    never_misleads("flipped bit", |whole| {
        let flip = |bit: usize| {
            let mut flipped = whole.to_vec();
            flipped[bit / 8] ^= 1 << (bit % 8);
            flipped
        };
        (0..whole.len() * 8).map(flip).collect()
    });
}

/// As after a loss of power, when a file's length reached the disk and its data did not.
#[test]
fn zeros_from_any_length() {
    never_misleads("zeroed tail", |whole| {
        (0..whole.len()).map(|at| [&whole[..at], &vec![0; whole.len() - at]].concat()).collect()
    });
}

#[test]
fn an_edited_record_is_refused_until_its_checksum_is_taken_out() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("record.json");
    files::claim_json(&path, &serde_json::json!({"attempt": 3})).unwrap();
    assert_eq!(
        files::expect_json::<serde_json::Value>(&path).unwrap().to_string(),
        r#"{"attempt":3}"#
    );
    let edited = fs::read_to_string(&path).unwrap().replacen('3', "1", 1);
    fs::write(&path, &edited).unwrap();
    let error = files::expect_json::<serde_json::Value>(&path).unwrap_err();
    assert!(error.to_string().contains("checksum is wrong"), "{error}");
    fs::write(&path, edited.split_once(',').unwrap().0.to_owned() + "}").unwrap();
    assert_eq!(files::expect_json::<serde_json::Value>(&path).unwrap()["attempt"], 1);
}

#[test]
fn a_damaged_line_of_a_journal_hides_no_other() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("journal");
    let writer = JournalWriter::open(&path).unwrap();
    for entry in [Entry::Progress, Entry::Requeue { held: false }, Entry::Checkpoint] {
        writer.write(entry).unwrap();
    }
    fs::write(&path, fs::read_to_string(&path).unwrap().replace("false", "true")).unwrap();
    let entries: Vec<_> =
        Journal::read(&path).unwrap().0.into_iter().map(|line| line.entry).collect();
    assert_eq!(entries, [Entry::Progress, Entry::Checkpoint]);
}

#[test]
fn a_record_written_in_the_place_of_a_damaged_one_is_not_taken_for_it() {
    let temp = tempfile::tempdir().unwrap();
    let (_, mut view) = samples::claimed(temp.path(), 0..2, vec![2]);
    let [mut first, mut second] = [(); 2].map(|()| view.writer().unwrap());
    let sound = first.file.metadata().unwrap().len();
    first.value(1, b"one").and(first.flush()).and(view.refresh(1)).unwrap();
    second.file.set_len(sound).unwrap();
    second.value(0, b"nil").and(second.flush()).unwrap();
    assert_eq!(view.outcome(view.item(1).unwrap()).unwrap_err().kind(), ErrorKind::Data);
}
