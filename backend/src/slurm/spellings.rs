//! sbatch's options, as its command line and its `#SBATCH` lines spell them.

/// What follows an option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takes {
    Nothing,
    /// A value, after `=` or as the next word.
    Value,
    /// A value after `=`, or none.
    OptionalValue,
}

#[derive(Clone, Copy, Debug)]
pub struct Spelling {
    pub long: &'static str,
    pub short: Option<char>,
    pub takes: Takes,
}

// These are the options of Slurm 22.05 to 26.05. A letter after a slash is the short form.
const WITH_NOTHING: &str = "consolidate-segments contiguous external help/h hold/H ignore-pbs \
    no-requeue overcommit/O oversubscribe/s parsable quiet/Q reboot spread-job spread-segments \
    stepmgr test-only usage use-min-nodes verbose/v version/V wait/W";
const WITH_AN_OPTIONAL_VALUE: &str =
    "exclusive get-user-env nice no-kill/k oom-kill-step propagate requeue resv-ports";
const WITH_A_VALUE: &str = "account/A acctg-freq array/a batch bb bbf begin/b chdir/D \
    cluster-constraint clusters/M comment constraint/C container container-id container-type \
    core-spec/S cores-per-socket cpu-freq cpus-per-gpu cpus-per-task/c deadline delay-boot \
    dependency/d distribution/m error/e exclude/x export export-file extra extra-node-info/B gid \
    gpu-bind gpu-freq gpus/G gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint \
    input/i job-name/J kill-on-invalid-dep licenses/L mail-type mail-user mcs-label mem mem-bind \
    mem-per-cpu mem-per-gpu mem-update mincpus network nodefile/F nodelist/w nodes/N ntasks/n \
    ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode output/o \
    partition/p power prefer priority profile qos/q reservation resources runtime segment signal \
    sockets-per-node switches thread-spec threads-per-core time/t time-min tmp tres-bind \
    tres-per-task uid wait-all-nodes wckey wrap";
/// Names that the manual leaves out, each with the one that it stands for.
const ALIASES: [(&str, &str); 2] = [("cluster", "clusters"), ("tasks-per-node", "ntasks-per-node")];

pub fn all() -> impl Iterator<Item = Spelling> {
    let lists = [
        (WITH_NOTHING, Takes::Nothing),
        (WITH_AN_OPTIONAL_VALUE, Takes::OptionalValue),
        (WITH_A_VALUE, Takes::Value),
    ];
    lists.into_iter().flat_map(|(list, takes)| {
        list.split(' ').map(move |entry| {
            let (long, short) = entry.split_once('/').unwrap_or((entry, ""));
            Spelling { long, short: short.chars().next(), takes }
        })
    })
}

/// The option with this name, or else all that it abbreviates.
pub(super) fn named(name: &str) -> Vec<Spelling> {
    let alias = ALIASES.iter().find(|(alias, _)| *alias == name);
    let name = alias.map_or(name, |(_, full)| full);
    match all().find(|option| option.long == name) {
        Some(exact) => vec![exact],
        None => all().filter(|option| option.long.starts_with(name)).collect(),
    }
}

/// The variables by which a user sets the option, without their `SBATCH_`.
pub(super) fn variables(long: &str) -> Vec<String> {
    let own = long.to_uppercase().replace('-', "_");
    let names: &[&str] = match long {
        "array" => &["ARRAY_INX"],
        "time" => &["TIMELIMIT"],
        "cpu-freq" => &["CPU_FREQ_REQ"],
        "segment" => &["SEGMENT_SIZE"],
        "bb" => &["BURST_BUFFER"],
        "switches" => &["REQ_SWITCH", "WAIT4SWITCH"],
        "mem" => &["MEM_PER_NODE"],
        // sbatch reads no variable for these, though its manual's pattern suggests one.
        "nodes" | "ntasks" | "ntasks-per-node" | "cpus-per-task" | "chdir" | "mail-type"
        | "mail-user" | "nodelist" | "exclude" | "comment" | "begin" | "dependency" => &[],
        _ => &[&own],
    };
    names.iter().map(|name| name.to_string()).collect()
}
