//! Seeded property tests and fuzzing, for the other crates' unit tests.
//!
//! Each case has a seed of its own, counted up from `SENDOFF_SEED` (0). `SENDOFF_CASES` replaces every
//! test's own number of cases. A failure prints the two values that repeat it.

mod fuzz;

use std::{env, ops::Range, process::Command, thread};

pub use fastrand::Rng;
pub use fuzz::{fuzz, fuzz_bytes, peak_bytes};

const SEED: &str = "SENDOFF_SEED";
const CASES: &str = "SENDOFF_CASES";

fn seeds(usual: u64) -> Range<u64> {
    let number = |name: &str| {
        let text = env::var(name).ok()?;
        Some(text.parse::<u64>().unwrap_or_else(|_| panic!("{name} is {text:?}; give a number")))
    };
    let first = number(SEED).unwrap_or(0);
    first..first.saturating_add(number(CASES).unwrap_or(usual))
}

/// Prints a line if the test fails while this lives.
struct OnFailure<F: Fn() -> String>(F);

impl<F: Fn() -> String> Drop for OnFailure<F> {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("{}", self.0());
        }
    }
}

/// Tries `property` with `usual` seeds.
pub fn cases(usual: u64, mut property: impl FnMut(&mut Rng)) {
    for seed in seeds(usual) {
        let _hint = OnFailure(|| format!("repeat this case with {SEED}={seed} {CASES}=1"));
        property(&mut Rng::with_seed(seed));
    }
}

/// Like [`cases`], in processes of their own: for code that handles signals or reaps children.
pub fn cases_apart(usual: u64, property: impl FnMut(&mut Rng)) {
    const MARK: &str = "SENDOFF_CASES_APART";
    const EACH: u64 = 100;
    if env::var_os(MARK).is_some() {
        return cases(usual, property);
    }
    let (seeds, test) = (seeds(usual), thread::current());
    for first in seeds.clone().step_by(EACH as usize) {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([test.name().unwrap(), "--exact"]).env(MARK, "1");
        command.env(SEED, first.to_string()).env(CASES, EACH.min(seeds.end - first).to_string());
        let output = command.output().unwrap();
        let [said, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        assert!(output.status.success() && said.contains(" 1 passed"), "{errors}{said}");
    }
}

pub fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

/// What means something to a shell, a scheduler or a parser, with a space between the pieces.
const SYNTAX: &str = r#"' " \ \\ ` $ $HOME ${x} $(false) $' ! # #SBATCH % %% %j %A %2x & * ? ~ ; | < > ( )
    [ ] { } {{ }} {{id}} {cc} {0} =stache= ::: = , : . .. / - -- -n _ + @ ^ a B 0 7 é ƒ İ 日 🦀"#;
const SPACES: [&str; 4] = [" ", "  ", "\u{a0}", "\u{2028}"];
const CONTROLS: [&str; 9] = ["\n", "\r", "\r\n", "\t", "\0", "\x01", "\x1f", "\x7f", "\u{85}"];

/// A short text that is hard to carry. About one in eight has a control character.
pub fn text(random: &mut Rng) -> String {
    let syntax: Vec<&str> = SYNTAX.split_ascii_whitespace().collect();
    (0..random.usize(..8))
        .map(|_| match random.u8(..28) {
            0 => pick(random, &CONTROLS),
            1..5 => pick(random, &SPACES),
            _ => pick(random, &syntax),
        })
        .collect()
}
