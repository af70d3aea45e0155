//! `sendoff plot`.

use std::{io::IsTerminal, path::PathBuf, time::SystemTime};

use sendoff::{Handle, Info};
use serde_json::json;

use crate::{
    CliError, Exit, Result, Session, output,
    parameters::Parameters,
    show,
    timeline::{
        lanes::{self, LaneKind},
        svg,
    },
};

#[derive(clap::Args)]
pub struct PlotArgs {
    /// Ids or their starts, names, keys or schedulers' ids
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
    /// Write the picture to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl PlotArgs {
    pub fn run(self, session: &Session) -> Result {
        if self.output.is_none() && !session.json && std::io::stdout().is_terminal() {
            let message = "the picture is SVG; name a file for it, as in -o timeline.svg";
            return Err(CliError::usage(message));
        }
        let jobs = session.find_all(&self.ids)?;
        let exit = session.refresh(&jobs)?;
        let (mut lanes, mut title, now) = (Vec::new(), String::new(), SystemTime::now());
        for job in &jobs {
            let info = job.info()?;
            let name = show::title(&info);
            let shape = shape(job, &info);
            let mut own = lanes::lanes(info.id, &name, shape, &job.events()?, now);
            if let LaneKind::Items(_) = shape
                && let Some(mut parameters) = Parameters::of(job)
            {
                for (item, lane) in (0..).zip(&mut own) {
                    lane.label.extend(parameters.label(item).map(|label| format!(" {label}")));
                }
            }
            lanes.extend(own);
            let state = info.counts.as_ref().map_or(info.state.to_string(), show::counts);
            title = format!("{} ({state}) {name}", info.id);
        }
        if jobs.len() > 1 {
            title = show::counted(jobs.len(), "job");
        }
        let svg = svg::draw(&title, &lanes);
        if let Some(path) = &self.output {
            std::fs::write(path, &svg).map_err(|cause| {
                CliError::new(Exit::FILE, format!("cannot write {}: {cause}", path.display()))
            })?;
        }
        let path = self.output.as_ref().map(|path| path.to_string_lossy());
        if session.json {
            output::json(&json!({ "path": path, "lanes": lanes.len(), "svg": svg }))?;
        } else if path.is_none() {
            output::bytes(svg.as_bytes())?;
        }
        Ok(exit)
    }
}

fn shape(job: &Handle, info: &Info) -> LaneKind {
    let Handle::Array(array) = job else { return LaneKind::Single };
    let (len, options) = (array.len() as u64, serde_json::to_value(&info.options));
    match options.ok().and_then(|options| options["workers"].as_u64()) {
        Some(workers) => LaneKind::Workers(workers.min(len)),
        None => LaneKind::Items(len),
    }
}
