//! What step records, logs and scraping the metrics cost of `throughput`.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::levada::{Dev, Levada};
use crate::load::Load;
use crate::report::{Report, Row, Target};
use crate::samples::percentile;
use crate::workload::THROUGHPUT;

const PAIRS: usize = 15;
const TURN: Duration = Duration::from_secs(1);

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    eprintln!("records: {PAIRS} pairs of agents");
    let bare = levada.configured("steps_size = '0'\nlogs_size = '0'");
    let (mut without, mut ratios) = (Vec::new(), Vec::new());
    for pair in 0..PAIRS {
        let mut rates = [0.0; 2];
        for side in [pair % 2, 1 - pair % 2] {
            let measure = |dev: &Dev| runs_per_second(dev, side == 0);
            rates[side] = [levada, &bare][side].with_dev(&[THROUGHPUT.workflow], measure)?;
        }
        without.push(rates[1]);
        ratios.push(rates[0] / rates[1]);
    }
    let without = percentile(&mut without, 50);
    let [low, ratio, high] = [25, 50, 75].map(|rank| percentile(&mut ratios, rank));
    report.note(format!(
        "`records` is the median of {PAIRS} pairs of agents: one at its defaults and scraped each \
         second, one that keeps no steps or logs; half of the pairs are from {low:.3}× to {high:.3}×."
    ));
    let target = Some(Target::RatioOver(0.9));
    report.push(Row::plain("records", "runs/s", without * ratio, Some(without), target));
    Ok(())
}

fn runs_per_second(dev: &Dev, is_watched: bool) -> Result<f64> {
    let mut load = Load::connect(dev, THROUGHPUT)?;
    load.drive(TURN, 1)?;
    let rate = std::thread::scope(|scope| {
        let scrape = scope.spawn(|| is_watched.then(|| dev.get("/metrics")).transpose());
        let rate = load.drive(TURN, 1)?.summary().runs_per_second;
        scrape.join().expect("a request does not panic").map(|_| rate)
    })?;
    let latest: serde_json::Value = serde_json::from_str(&dev.get("/v1/runs?limit=1")?)?;
    let id = latest["runs"][0]["id"].as_str().unwrap_or_default();
    let has_steps = dev.get(&format!("/v1/runs/{id}/steps"))?.contains("\"s9\"");
    ensure!(has_steps == is_watched, "the agent does not keep steps as it was told to");
    Ok(rate)
}
