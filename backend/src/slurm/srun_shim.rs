//! A stand-in for srun that puts words of ours before the command of each step.
//!
//! A script's steps are started by Slurm's daemons, so nothing else of sendoff's reaches them.

use super::spellings::{self, Takes};
use crate::script::quote;

/// The options of srun that sbatch lacks.
const WITH_A_VALUE: &str = "bcast-exclude cpu-bind cpu_bind epilog het-group ignore-signals jobid \
    mpi msg-timeout prolog relative slurmd-debug task-epilog task-prolog tasks-per-node threads wait";
const WITHOUT_ONE: &str = "disable-status exact immediate kill-on-bad-exit label overlap \
    preserve-env quit-on-interrupt unbuffered wait-for-children x11";

/// A step that it cannot read, or whose command is no program of the user's, is left as it is.
const SHIM: &str = r#"while IFS= read -r real; do [[ $real -ef $0 ]] || break; done < <(type -ap srun)
[[ $real && ! $real -ef $0 ]] || { echo 'srun: command not found' >&2; exit 127; }
given=("$@") words=()
while (($#)); do
  case $1 in
    --multi-prog* | --pty* | --bcast | --bcast=* | --container*) break ;;
    --*=* | --) ;;
    --*) if [[ $with_a_value == *" ${1#--} "* ]]; then words+=("$1") && shift
      elif [[ $without_one != *" ${1#--} "* ]]; then break; fi ;;
    -*) if [[ $1 =~ ^-[EHlOQsuvXZ]*[AbBcCdDeFGiJLmMnNopqrStTwWx]$ ]]; then words+=("$1") && shift; fi ;;
    *orted | *prted | *_proxy) break ;;
    :) ;;
    *) words+=("${before[@]}")
      while (($#)) && [[ $1 != : ]]; do words+=("$1") && shift; done ;;
  esac
  (($#)) && words+=("$1") && shift
done
if (($#)); then exec "$real" "${given[@]}"; fi
exec "$real" "${words[@]}"
"#;

pub fn srun_shim(before: &[&str]) -> String {
    let names = |has_a_value: bool, own: &str| {
        let shared = spellings::all().filter(|it| (it.takes == Takes::Value) == has_a_value);
        shared.fold(format!(" {own} "), |all, option| all + option.long + " ")
    };
    let before = Vec::from_iter(before.iter().map(|word| quote(word))).join(" ");
    let (with_a_value, without_one) = (names(true, WITH_A_VALUE), names(false, WITHOUT_ONE));
    format!(
        "#!/bin/bash\nbefore=({before})\nwith_a_value='{with_a_value}'\nwithout_one='{without_one}'\n{SHIM}"
    )
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    #[test]
    fn the_words_go_before_each_command_or_nowhere() {
        let dir = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink("/bin/echo", dir.path().join("srun")).unwrap();
        for (line, expected) in [
            ("a -n 2", "@ a -n 2"),
            (
                "-N 2 -ln4 -ul -uc 3 --mpi pmi2 --exclusive -K a",
                "-N 2 -ln4 -ul -uc 3 --mpi pmi2 --exclusive -K @ a",
            ),
            ("--ntasks=1 a b : -c 2 c", "--ntasks=1 @ a b : -c 2 @ c"),
            ("--site-option x a", "--site-option x a"),
            ("--multi-prog tasks", "--multi-prog tasks"),
            ("--ntasks=2 /bin/orted", "--ntasks=2 /bin/orted"),
        ] {
            let mut bash = Command::new("/bin/bash");
            bash.args(["-c", &super::srun_shim(&["@"]), "shim"]).args(line.split(' '));
            let output = bash.env("PATH", dir.path()).output().unwrap();
            assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), expected, "{output:?}");
        }
    }
}
