//! The study's four stages: prepare the data, train each trial, score each network, pick the best.

use anyhow::{Context as _, Result};
use fastrand::Rng;
use sendoff::{Array, Context, Executor, Job, Options, task};
use serde::{Deserialize, Serialize};

use super::network::{Network, Point, spirals};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    pub width: usize,
    pub rate: f64,
    pub epochs: u64,
}

impl Trial {
    /// The same for each number, so a longer list begins with the shorter one.
    pub fn number(number: u64) -> Self {
        let rate = 10_f64.powf(3.0 * Rng::with_seed(number).f64() - 3.0);
        Self {
            width: [8, 16, 24][number as usize % 3],
            rate: (rate * 1e6).round() / 1e6,
            epochs: 200,
        }
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Score {
    pub trial: Trial,
    pub accuracy: f64,
}

pub struct Study {
    pub fits: Array<(Trial, Network)>,
    pub best: Job<Score>,
}

/// Queues all stages at once. The generic argument stands for the state of the code, which no cache compares.
pub fn submit<const HAS_BUG: bool>(executor: &Executor, trials: Vec<Trial>) -> Result<Study> {
    let prepare = task!(|| {
        println!("preparing");
        Ok(spirals(1, 200))
    });
    let data = executor.submit(prepare.cache("data"))?;

    let packed = executor.with(Options::new().workers(1).slots(2));
    let fit =
        task!([data], |ctx, trial: Trial| Ok((trial, train(ctx, data.result()?, trial, HAS_BUG)?)));
    let fits = packed.map(trials, fit.cache("fit"))?;

    let score = task!(|_, (trial, network): (Trial, Network)| Ok(score(trial, &network)));
    let scores = packed.map_results(&fits, score.cache("score"))?;

    let best = executor.submit(task!([scores], |_| best_of(&scores)).cache("best"))?;
    Ok(Study { fits, best })
}

pub fn train(ctx: &Context, data: Vec<Point>, trial: Trial, has_bug: bool) -> Result<Network> {
    let (mut epoch, mut network) = ctx.restore()?.unwrap_or_else(|| (0, Network::new(trial.width)));
    println!("training {trial:?} from epoch {epoch}");
    while epoch < trial.epochs {
        if epoch == trial.epochs / 2 {
            ctx.save(&(epoch, &network))?;
            network.cut_down(12, has_bug);
        }
        // Seeded by the epoch, so that a run that resumes ends exactly as one that never stopped.
        let mut points = data.clone();
        Rng::with_seed(epoch).shuffle(&mut points);
        points.iter().for_each(|point| network.learn(point, trial.rate));
        epoch += 1;
        let loss = network.loss(&data);
        ctx.report([("step", epoch as f64), ("loss", loss)])?;
        if !loss.is_finite() {
            return Err(ctx.prune());
        }
        ctx.checkpoint(&(epoch, &network))?;
    }
    Ok(network)
}

pub fn score(trial: Trial, network: &Network) -> Score {
    println!("scoring {trial:?}");
    Score { trial, accuracy: network.accuracy(&spirals(2, 1000)) }
}

fn best_of(scores: &Array<Score>) -> Result<Score> {
    println!("picking from {}", scores.len());
    let kept =
        scores.results().filter(|score| !score.as_ref().is_err_and(sendoff::Error::is_pruned));
    let kept: Vec<Score> = kept.collect::<Result<_, _>>()?;
    kept.into_iter()
        .max_by(|a, b| a.accuracy.total_cmp(&b.accuracy))
        .context("every trial was pruned")
}
