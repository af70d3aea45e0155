//! One file of each kind, and what its reader makes of it.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use sendoff_store::{
    Cause, Claim, Codec, Ending, Entry, FailedAttempt, Failure, InputWriter, Inputs, Journal,
    JournalWriter, Outcome, PackedRun, PackedRunDir, RangeView, Result, Sealed, Stream, Tally,
    files, sealed,
};

pub const CODECS: &[Codec] = &[
    Codec::MessagePack,
    #[cfg(feature = "bincode")]
    Codec::Bincode,
];

/// What a reader gave, by what was asked for. A refusal gives nothing.
pub type Facts = BTreeMap<String, String>;

type RecordReader = Box<dyn Fn(&mut Facts) -> Result<()>>;

pub struct Sample {
    pub path: PathBuf,
    read: RecordReader,
}

impl Sample {
    fn new(path: &Path, read: impl Fn(&Path, &mut Facts) -> Result<()> + 'static) -> Self {
        let own = path.to_owned();
        Self { path: path.to_owned(), read: Box::new(move |facts| read(&own, facts)) }
    }

    pub fn read(&self) -> Facts {
        let mut facts = Facts::new();
        if let Err(error) = (self.read)(&mut facts) {
            assert_eq!(error.kind(), sendoff_store::ErrorKind::Data, "{error}");
        }
        facts
    }

    /// Changes the file in place, since ext4 syncs one that is emptied and written anew.
    pub fn set(&self, bytes: &[u8]) {
        let mut file = fs::File::options().write(true).open(&self.path).unwrap();
        std::io::Write::write_all(&mut file, bytes).and(file.set_len(bytes.len() as u64)).unwrap();
    }
}

fn tell(facts: &mut Facts, name: impl ToString, fact: impl std::fmt::Debug) {
    facts.insert(name.to_string(), format!("{fact:?}"));
}

pub fn all(dir: &Path) -> Vec<Sample> {
    let mut samples: Vec<Sample> = CODECS.iter().map(|codec| value(dir, *codec)).collect();
    samples.extend([outcome(dir), journal(dir)]);
    samples.extend(inputs(dir).into_iter().chain(packed(dir)));
    samples
}

fn value(dir: &Path, codec: Codec) -> Sample {
    let path = dir.join(format!("{codec:?}"));
    sealed::write(&path, codec, &("text", 7_u64)).unwrap();
    Sample::new(&path, |path, facts| {
        Sealed::open(path)?.decode::<(String, u64)>().map(|value| tell(facts, "value", value))
    })
}

fn outcome(dir: &Path) -> Sample {
    let (path, time) = (dir.join("outcome.json"), Timestamp::UNIX_EPOCH);
    let failure = Some(Failure::Exit { code: 3 });
    files::claim_json(&path, &Outcome { attempt: Some(3), failure, rank: 0, node: None, time })
        .unwrap();
    Sample::new(&path, |path, facts| {
        files::expect_json::<Outcome>(path).map(|outcome| tell(facts, "outcome", outcome))
    })
}

fn journal(dir: &Path) -> Sample {
    let path = dir.join("journal");
    let (writer, cause) = (JournalWriter::open(&path).unwrap(), Cause::Preempted);
    let end = Entry::End { ending: Ending::Interrupted(cause), usage: None };
    for entry in [Entry::Interrupt { cause }, end, Entry::Requeue { held: false }] {
        writer.write(entry).unwrap();
    }
    Sample::new(&path, |path, facts| {
        Journal::read(path)?.0.iter().for_each(|line| tell(facts, format!("{line:?}"), ()));
        Ok(())
    })
}

fn inputs(dir: &Path) -> [Sample; 2] {
    let path = dir.join("inputs");
    let mut writer = InputWriter::create(&path).unwrap();
    (0..66).for_each(|item| writer.push(&[item]).unwrap());
    writer.finish().unwrap();
    let read = |path: &Path, facts: &mut Facts| {
        let mut inputs = Inputs::open(&path.with_extension(""))?;
        for item in [65, 0, 1, 66, 63, 64, u64::MAX, 2] {
            inputs.get(item).into_iter().for_each(|input| tell(facts, item, input));
        }
        Ok(())
    };
    [Sample::new(&path, read), Sample::new(&path.with_extension("index"), read)]
}

/// A pass of these items with its first range claimed.
pub fn claimed(
    dir: &Path,
    items: std::ops::Range<u64>,
    ends: Vec<u64>,
) -> (PackedRunDir, RangeView) {
    let (dir, time, fresh) = (PackedRunDir::of(dir, 1), Timestamp::UNIX_EPOCH, Default::default());
    let pass = PackedRun {
        number: 1,
        items: items.into(),
        fresh,
        workers: 0..1,
        batch: "job".into(),
        ends,
        time,
    };
    let claim = Claim { worker: 0, attempt: 1, node: "n1".into(), parents: None, time };
    assert!(dir.claim(&pass).unwrap() && claim.create(&dir.claim_path(0, 1)).unwrap());
    let mut view = RangeView::new(&dir, &pass, 0);
    view.refresh(1).unwrap();
    (dir, view)
}

fn packed(job_dir: &Path) -> [Sample; 2] {
    let (dir, view) = claimed(job_dir, 10..15, vec![3, 5]);
    let mut writer = view.writer().unwrap();
    writer.mark(0, [4, 0]).and(writer.value(0, b"zero")).unwrap();
    writer
        .failed_attempt(1, &FailedAttempt::WorkerLost)
        .and(writer.failure(1, &Failure::TimedOut))
        .unwrap();
    writer.value(2, b"two").unwrap();
    writer.seal(Tally { completed: 2, failed: 1, ..Tally::default() }).unwrap();

    let claim = dir.claim_path(0, 1);
    let read = move |_: &Path, facts: &mut Facts| {
        let Some(pass) = dir.read()? else { return Ok(()) };
        let mut view = RangeView::new(&dir, &pass, 0);
        view.refresh(1)?;
        for (place, position) in pass.range(0).enumerate() {
            assert_eq!(pass.range_at(position), 0);
            view.printed(place, Stream::Stdout);
            if let Some(found) = view.item(place) {
                tell(facts, pass.items.get(position).unwrap(), view.outcome(found)?);
            }
        }
        let (claim, tally) = Claim::summary(&dir.claim_path(0, 1))?;
        tell(facts, "claim", claim);
        tally.into_iter().for_each(|tally| tell(facts, "tally", tally));
        Ok(())
    };
    [Sample::new(&claim, read.clone()), Sample::new(&job_dir.join("passes/1/pass.json"), read)]
}
