//! From options to the arguments of PBS's `qsub`.

use std::time::Duration;

use sendoff_store::{Result, bail};

use crate::{
    Settings,
    qsub::{Dialect, Shape, Words, has_chunks, mail_points, resources, start_time},
};

/// A time limit as the resource `walltime`. PBS has no word for none.
pub(super) fn limit(limit: Duration) -> Option<String> {
    u32::try_from(limit.as_millis().div_ceil(1000))
        .ok()
        .map(|seconds| format!("{}={seconds}", Dialect::Pbs.time_limit()))
}

pub(super) fn arguments(settings: &Settings) -> Result<Vec<String>> {
    let extra = settings.qsub_args.as_deref().unwrap_or_default();
    // Without -f, qsub leaves a helper running, through which later jobs would be sent.
    let mut words = Words(["-f", "-j", "oe"].map(String::from).into());
    // An array must be able to run again.
    words.add("-r", (settings.forbids_requeue() && settings.workers.is_none()).then_some("n"));
    words.add("-q", settings.partition.as_ref());
    words.add("-A", settings.account.as_ref());
    words.add("-M", settings.mail_user.as_ref());
    words.add("-m", settings.mail_type.as_deref().map_or(Ok("n".into()), mail_points).map(Some)?);
    words.add("-a", settings.begin.as_deref().map(|time| start_time("PBS", time)).transpose()?);
    words.add("-l", settings.timeout.and_then(|span| limit(span.0)));
    let shape = Shape::of(settings)?;
    let chunks = chunks(&shape, settings)?;
    match has_chunks(extra) {
        true if chunks != "1:ncpus=1" => bail!(
            "the select of the script or of qsub_args conflicts with the options for CPUs, memory, GPUs and nodes; give one or the other"
        ),
        true => {}
        false => words.add("-l", Some(format!("select={chunks}"))),
    }
    let places = [(shape.nodes > 1, "scatter"), (settings.exclusive == Some(true), "exclhost")];
    let places = Vec::from_iter(
        places.into_iter().filter_map(|(is_asked, place)| is_asked.then_some(place)),
    );
    words.add(
        "-l",
        (!places.is_empty() && resources(extra).all(|name| name != "place"))
            .then(|| format!("place={}", places.join(":"))),
    );
    Ok([&words.0, extra].concat())
}

fn chunks(shape: &Shape, settings: &Settings) -> Result<String> {
    let name = |own: &Option<String>, usual: &str| own.clone().unwrap_or(usual.into());
    let resources = [
        Some(format!("ncpus={}", shape.cpus)),
        (shape.tasks > 1).then(|| format!("mpiprocs={}", shape.tasks)),
        shape.memory.map(|bytes| {
            format!("{}={}mb", name(&settings.memory_resource, "mem"), bytes.div_ceil(1 << 20))
        }),
        shape.gpus.map(|count| format!("{}={count}", name(&settings.gpu_resource, "ngpus"))),
        settings.constraint.as_ref().map(|resources| resources.replace(',', ":")),
    ];
    let each = Vec::from_iter(resources.into_iter().flatten()).join(":");
    match shape.hosts.len() as u64 {
        0 => Ok(format!("{}:{each}", shape.nodes)),
        count if count == shape.nodes => {
            Ok(Vec::from_iter(shape.hosts.iter().map(|host| format!("1:{each}:host={host}")))
                .join("+"))
        }
        count => bail!(
            "the option nodelist has {count} hosts, and PBS takes one for each of the job's {} nodes",
            shape.nodes
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Memory, Options};

    #[test]
    fn options_become_chunks() {
        let said = |options: Options| {
            arguments(&options.into())
                .map_or_else(|why| why.to_string(), |words| words[3..].join(" "))
        };
        let job = Options::new()
            .nodes(2)
            .tasks_per_node(2)
            .cpus(3)
            .memory_per_cpu(Memory::gib(1))
            .gpus(4);
        assert_eq!(
            said(job.clone().partition("low").timeout(Duration::from_secs(90)).exclusive(true)),
            "-q low -m n -l walltime=90 -l select=2:ncpus=6:mpiprocs=2:mem=6144mb:ngpus=2 -l place=scatter:exclhost"
        );
        assert_eq!(
            said(Options::new().nodelist("a").constraint("cpu=rome").gpus(1).gpu_resource("g")),
            "-m n -l select=1:ncpus=1:g=1:cpu=rome:host=a"
        );
        assert_eq!(said(Options::new().qsub_args(["-l", "select=3"])), "-m n -l select=3");
        assert!(said(job.clone().qsub_args(["-lselect=3"])).contains("conflicts"));
        assert!(said(job.nodelist("a")).contains("nodelist"));
    }
}
