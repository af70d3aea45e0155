//! The arguments of srun that could not have their effect, since srun starts the supervisor.

use sendoff_options::refuse;
use sendoff_store::Result;

/// Each has its long name, its letter if it has one, and what to do instead.
const REFUSED: &[(&str, &str, &str)] = &[
    ("output", "o", "set the option output"),
    ("error", "e", "set the option error"),
    ("input", "i", "set the option input"),
    ("open-mode", "", "set the option open_mode"),
    ("pty", "", "run srun by hand for a terminal"),
    ("multi-prog", "", "branch on $SENDOFF_RANK, or call srun in a script"),
    ("jobid", "", "remove it"),
    ("no-allocate", "Z", "remove it"),
    ("async", "", "remove it"),
    ("test-only", "", "call check"),
    ("help", "h", "remove it"),
    ("usage", "", "remove it"),
    ("version", "V", "remove it"),
];

/// The short options that take no value, and so may have another behind them in one word.
const FLAGS: &str = "EHlOQsuvX";

pub(super) fn check(words: &[String]) -> Result<()> {
    for word in words {
        let is_meant = |(long, short, _): &&(&str, &str, &str)| match word.strip_prefix("--") {
            // Fewer letters are ambiguous, which srun says itself.
            Some(rest) => {
                rest.split('=').next().is_some_and(|it| it.len() > 2 && long.starts_with(it))
            }
            None => word.strip_prefix('-').is_some_and(|letters| {
                !short.is_empty()
                    && letters.trim_start_matches(|c| FLAGS.contains(c)).starts_with(short)
            }),
        };
        if let Some((long, _, cure)) = REFUSED.iter().find(is_meant) {
            return refuse(
                "srun_args",
                format_args!("has --{long}, which cannot be honoured; {cure}"),
            );
        } else if matches!(word.as_str(), "-K0" | "--kill-on-bad-exit=0") {
            let why = "cannot keep ranks alive after one has failed; call srun in a script";
            return refuse("srun_args", format_args!("has {word}, which {why}"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_would_pass_the_task_by_is_refused_in_any_spelling() {
        let check = |line: &str| check(&Vec::from_iter(line.split(' ').map(String::from)));
        for (line, said) in
            [("-o x", "--output"), ("--err=x", "--error"), ("-lix", "--input"), ("-K0", "-K0")]
        {
            assert!(check(line).unwrap_err().to_string().contains(said), "{line}");
        }
        check("-u --cpu-bind=cores -Jlong --mpi pmi2 --nodelist=n1 --ntasks-per-core=1").unwrap();
    }
}
