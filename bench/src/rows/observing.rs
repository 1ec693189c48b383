//! What step records, logs and scraping the metrics cost of `throughput`.

use anyhow::{Result, ensure};

use super::pairs;
use crate::effort::{pick, seconds};
use crate::report::{Report, Target};
use crate::rig::{Api, Levada, Load};
use crate::workload::THROUGHPUT;

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    let bare = levada.configured("steps_size = '0'\nlogs_size = '0'");
    let [with, without] = pairs::with_and_without(pick(15, 1), |is_watched| {
        let levada = if is_watched { levada } else { &bare };
        levada.with_dev(&[THROUGHPUT.workflow], |dev| runs_per_second(&dev.api, is_watched))
    })?;
    let row = report.row("throughput, scraped each second", "runs/s", with);
    row.beside("no steps, logs or scrapes", without).target(Target::RatioAtLeast(0.9));
    report.note(pairs::METHOD);
    Ok(())
}

fn runs_per_second(api: &Api, is_watched: bool) -> Result<f64> {
    let mut load = Load::connect(api, THROUGHPUT)?;
    load.drive(seconds(1.0), 1)?;
    let rate = std::thread::scope(|scope| {
        let scrape = scope.spawn(|| is_watched.then(|| api.get("/metrics")).transpose());
        let rate = load.drive(seconds(1.0), 1)?.summary().runs_per_second;
        scrape.join().expect("a request does not panic").map(|_| rate)
    })?;
    let latest = api.json("/v1/runs?limit=1")?;
    let id = latest["runs"][0]["id"].as_str().unwrap_or_default();
    let has_steps = api.get(&format!("/v1/runs/{id}/steps"))?.contains("\"s9\"");
    ensure!(has_steps == is_watched, "the agent does not keep steps as it was told to");
    Ok(rate)
}
