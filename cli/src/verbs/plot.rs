//! `sendoff plot`.

use std::{collections::BTreeSet, io::IsTerminal, path::PathBuf, time::SystemTime};

use sendoff::{Handle, Info, Metrics};
use serde_json::json;

use crate::{
    CliError, Exit, Result, Session,
    curves::{self, Curve},
    listing, output,
    parameters::Parameters,
    show,
    timeline::{
        lanes::{self, LaneKind},
        svg,
    },
};

const OTHER_PICTURES: &str = "png jpg jpeg gif webp avif bmp tif tiff pdf eps ps svgz";
const MAX_CURVES: usize = 5000;

#[derive(clap::Args)]
pub struct PlotArgs {
    /// Ids or their starts, names, keys or schedulers' ids
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
    /// Write the picture to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Draw this metric, with a curve for each job or item
    #[arg(long, value_name = "NAME")]
    metric: Option<String>,
    /// The metric of the horizontal axis [default: step, or epoch, or the record's number]
    #[arg(long, value_name = "NAME", requires = "metric")]
    against: Option<String>,
    /// Make the vertical axis logarithmic
    #[arg(long, requires = "metric")]
    log: bool,
}

impl PlotArgs {
    pub fn run(self, session: &Session) -> Result {
        if self.output.is_none() && !session.json && std::io::stdout().is_terminal() {
            let message = "the picture is SVG; name a file for it, as in -o timeline.svg";
            return Err(CliError::usage(message));
        }
        let ending =
            self.output.as_ref().and_then(|path| Some(path.extension()?.to_str()?.to_lowercase()));
        if let Some(ending) =
            ending.filter(|ending| OTHER_PICTURES.split(' ').any(|it| it == ending))
        {
            return Err(CliError::usage(format!(
                "the picture is SVG, and cannot be written as .{ending}; end the name in .svg, and convert that, as with rsvg-convert"
            )));
        }
        let jobs = session.find_all(&self.ids)?;
        let exit = session.refresh(&jobs)?;
        let infos = jobs.iter().map(Handle::info).collect::<sendoff::Result<Vec<_>>>()?;
        let title = match &infos[..] {
            [info] => {
                let state = info.counts.as_ref().map_or(info.state.to_string(), show::counts);
                format!("{} ({state}) {}", info.id, show::title(info))
            }
            _ => show::counted(jobs.len(), "job"),
        };
        let (svg, lanes) = match &self.metric {
            Some(metric) => self.curves(&title, metric, &jobs)?,
            None => timeline(&title, &jobs, &infos)?,
        };
        if let Some(path) = &self.output {
            std::fs::write(path, &svg).map_err(|cause| {
                CliError::new(Exit::FILE, format!("cannot write {}: {cause}", path.display()))
            })?;
        }
        let path = self.output.as_ref().map(|path| path.to_string_lossy());
        if session.json {
            output::json(&json!({ "path": path, "lanes": lanes, "svg": svg }))?;
        } else if path.is_none() {
            output::bytes(svg.as_bytes())?;
        }
        Ok(exit)
    }

    /// The picture, and how many curves it has.
    fn curves(&self, title: &str, metric: &str, jobs: &[Handle]) -> Result<(String, usize)> {
        let len = |job: &Handle| if let Handle::Array(array) = job { array.len() } else { 1 };
        let count: usize = jobs.iter().map(len).sum();
        if count > MAX_CURVES {
            return Err(CliError::usage(format!(
                "a picture has at most {MAX_CURVES} curves; name some items, or draw the records of `sendoff metrics`"
            )));
        }
        let (mut curves, mut names, mut across) =
            (Vec::new(), BTreeSet::new(), self.against.clone());
        for job in jobs {
            let states =
                if let Handle::Array(array) = job { array.states()? } else { vec![job.state()?] };
            let mut parameters = Parameters::of(job);
            for (item, state) in listing::items(job).zip(states) {
                let Handle::Job(item) = item else { continue };
                let mut records = item.metrics()?;
                names.extend(
                    records
                        .iter()
                        .rev()
                        .take(100)
                        .flat_map(|it| it.iter().map(|(name, _)| name.to_owned())),
                );
                records.retain(|record| record.get(metric).is_some());
                let Some(first) = records.first() else { continue };
                let usual = || {
                    ["step", "epoch"]
                        .into_iter()
                        .find(|name| first.get(name).is_some())
                        .unwrap_or("")
                        .into()
                };
                let name: &String = across.get_or_insert_with(usual);
                let place = |at: usize, record: &Metrics| {
                    if name.is_empty() { Some(at as f64 + 1.0) } else { record.get(name) }
                };
                let points = records
                    .iter()
                    .enumerate()
                    .filter_map(|(at, it)| Some((place(at, it)?, it.get(metric)?)));
                let points = Vec::from_iter(points);
                if points.len() < records.len() {
                    log::warn!(
                        "records that have {metric:?} and no {name:?} are left out; --against names another axis"
                    );
                }
                let own =
                    item.id().index().zip(parameters.as_mut()).and_then(|(at, all)| all.label(at));
                let short = item
                    .id()
                    .index()
                    .filter(|_| jobs.len() == 1)
                    .map_or(item.id().to_string(), |at| at.to_string());
                let label = own.into_iter().fold(short, |short, own| format!("{short}  {own}"));
                curves
                    .extend((!points.is_empty()).then(|| Curve::new(label, state, &points, count)));
            }
        }
        let across = across.filter(|name| !name.is_empty());
        if curves.is_empty() {
            let wanted =
                across.map_or(format!("{metric:?}"), |name| format!("{metric:?} and {name:?}"));
            return Err(CliError::usage(
                match Vec::from_iter(names.into_iter().take(20)).join(", ") {
                    known if known.is_empty() => {
                        "nothing has been reported so far; use ctx.report, or $SENDOFF_METRICS"
                            .into()
                    }
                    known => format!("no record has {wanted}; there are {known}"),
                },
            ));
        }
        let names = [across.as_deref().unwrap_or("record"), metric];
        Ok((curves::draw(title, names, &curves, self.log), curves.len()))
    }
}

/// The picture, and how many lanes it has.
fn timeline(title: &str, jobs: &[Handle], infos: &[Info]) -> Result<(String, usize)> {
    let (mut lanes, now) = (Vec::new(), SystemTime::now());
    for (job, info) in jobs.iter().zip(infos) {
        let shape = shape(job, info);
        let mut own = lanes::lanes(info.id, &show::title(info), shape, &job.events()?, now);
        if let LaneKind::Items(_) = shape
            && let Some(mut parameters) = Parameters::of(job)
        {
            for (item, lane) in (0..).zip(&mut own) {
                lane.label.extend(parameters.label(item).map(|label| format!(" {label}")));
            }
        }
        lanes.extend(own);
    }
    Ok((svg::draw(title, &lanes), lanes.len()))
}

fn shape(job: &Handle, info: &Info) -> LaneKind {
    let Handle::Array(array) = job else { return LaneKind::Single };
    let (len, options) = (array.len() as u64, serde_json::to_value(&info.options));
    match options.ok().and_then(|options| options["workers"].as_u64()) {
        Some(workers) => LaneKind::Workers(workers.min(len)),
        None => LaneKind::Items(len),
    }
}
