//! From options to the arguments of Grid Engine's `qsub`.

use std::time::Duration;

use sendoff_store::{Result, bail, err};

use crate::{
    Settings,
    qsub::{Dialect, Shape, Words, mail_points, start_time},
};

const NAME_IT: &str = "name the site's in your profile, which `sendoff doctor` suggests";

/// A time limit, as the resource `h_rt`.
pub(super) fn limit(limit: Duration) -> String {
    let seconds = u32::try_from(limit.as_millis().div_ceil(1000));
    let value = seconds.map_or("INFINITY".into(), |seconds| seconds.to_string());
    format!("{}={value}", Dialect::GridEngine.time_limit())
}

/// `is_per_slot` says whether the site multiplies a request for a resource by the job's slots on a host.
pub(super) fn arguments(
    settings: &Settings,
    is_per_slot: &dyn Fn(&str) -> bool,
) -> Result<Vec<String>> {
    let (shape, extra) = (Shape::of(settings)?, settings.qsub_args.as_deref().unwrap_or_default());
    // With `-w e`, a request that no queue can meet is refused, and does not wait for ever.
    let rerun = if settings.forbids_requeue() { "n" } else { "y" };
    let mut words = Words(
        ["-terse", "-notify", "-b", "n", "-j", "y", "-wd", "/", "-w", "e", "-r", rerun]
            .map(String::from)
            .into(),
    );
    words.add("-q", settings.partition.as_ref());
    words.add("-A", settings.account.as_ref());
    words.add("-ar", settings.reservation.as_ref());
    words.add("-M", settings.mail_user.as_ref());
    words.add("-m", settings.mail_type.as_deref().map(mail_points).transpose()?);
    words.add(
        "-a",
        settings.begin.as_deref().map(|time| start_time("Grid Engine", time)).transpose()?,
    );
    words.add("-l", settings.timeout.map(|span| limit(span.0)));
    words.add("-l", settings.constraint.as_ref());
    words.add("-l", hosts(&shape.hosts, &Shape::hosts("exclude", &settings.exclude)?));

    if let slots @ 2.. = shape.nodes.saturating_mul(shape.cpus) {
        let (option, name) = match shape.nodes {
            1 => ("parallel_environment", &settings.parallel_environment),
            _ => ("multi_node_environment", &settings.multi_node_environment),
        };
        if extra.iter().any(|word| word == "-pe") {
            bail!(
                "the -pe of the script or of qsub_args conflicts with the options cpus, nodes and tasks_per_node; give one or the other"
            );
        }
        let name = name
            .as_ref()
            .ok_or_else(|| err!("Grid Engine needs a {option} for {slots} slots; {NAME_IT}"))?;
        words.0.extend(["-pe".into(), name.clone(), slots.to_string()]);
    }
    let share = |option: &str, name: &Option<String>| {
        let name = name
            .clone()
            .ok_or_else(|| err!("Grid Engine needs a {option} for that request; {NAME_IT}"))?;
        Ok::<_, sendoff_store::Error>((
            if shape.cpus > 1 && is_per_slot(&name) { shape.cpus } else { 1 },
            name,
        ))
    };
    if let Some(bytes) = shape.memory {
        let (parts, name) = share("memory_resource", &settings.memory_resource)?;
        words.add("-l", Some(format!("{name}={}M", bytes.div_ceil(parts).div_ceil(1 << 20))));
    }
    if let Some(count) = shape.gpus {
        let (parts, name) = share("gpu_resource", &settings.gpu_resource)?;
        // It is rounded down, so that the parts never add up to more than the node has.
        words.add(
            "-l",
            Some(format!("{name}={}", (count as f64 / parts as f64 * 1e9).floor() / 1e9)),
        );
    }
    Ok([&words.0, extra].concat())
}

fn hosts(wanted: &[String], unwanted: &[String]) -> Option<String> {
    let terms = [("", wanted), ("!", unwanted)].into_iter().filter(|(_, hosts)| !hosts.is_empty());
    let terms = Vec::from_iter(terms.map(|(not, hosts)| format!("{not}({})", hosts.join("|"))));
    (!terms.is_empty()).then(|| format!("h={}", terms.join("&")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Memory, Options};

    fn said(options: Options) -> String {
        let words = arguments(&options.into(), &|name| name != "per_job");
        words.map_or_else(|why| why.to_string(), |words| words[12..].join(" "))
    }

    #[test]
    fn a_nodes_request_is_divided_among_its_slots() {
        let site = Options::new()
            .parallel_environment("smp")
            .multi_node_environment("mpi")
            .memory_resource("mf");
        let job =
            site.cpus(4).memory(Memory::gib(2)).gpus(1).timeout(Duration::from_millis(90_500));
        assert_eq!(
            said(job.clone().gpu_resource("gpu")),
            "-l h_rt=91 -pe smp 4 -l mf=512M -l gpu=0.25"
        );
        assert_eq!(
            said(job.gpu_resource("per_job").nodes(2).gpus(4)),
            "-l h_rt=91 -pe mpi 8 -l mf=512M -l per_job=2"
        );
        let placed =
            Options::new().partition("low").nodelist("n[1-2]").exclude("n3").qsub_args(["-P", "x"]);
        assert_eq!(said(placed), "-q low -l h=(n1|n2)&!(n3) -P x");
    }

    #[test]
    fn a_name_that_only_the_site_knows_is_asked_for() {
        for (options, name) in [
            (Options::new().cpus(2), "parallel_environment"),
            (Options::new().nodes(2), "multi_node_environment"),
            (Options::new().gpus(1), "gpu_resource"),
            (Options::new().memory(Memory::gib(1)), "memory_resource"),
        ] {
            assert!(said(options).contains(name), "{name}");
        }
    }
}
