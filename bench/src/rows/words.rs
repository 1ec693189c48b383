//! Word count, and how much of a run passes outside its functions.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::effort::pick;
use crate::rig::Api;
use crate::samples::percentile;

pub const WORKFLOW: &str = "words";
const BOOKS: u64 = 8;
const WORDS_A_BOOK: u64 = 70_000;

/// Medians.
pub struct Times {
    pub run_ms: f64,
    pub between_ms: f64,
}

/// A hollow run passes next to no data.
pub fn measure(api: &Api, runs: u64, is_hollow: bool) -> Result<Times> {
    let (mut connection, warm_up_runs) = (api.connect()?, pick(3, 1));
    let (mut whole, mut between) = (Vec::new(), Vec::new());
    for more in 0..warm_up_runs + runs {
        let request =
            api.invocation(WORKFLOW, &format!(r#"{{"words":{more},"hollow":{is_hollow}}}"#));
        let began = Instant::now();
        let body = connection.exchange(&request)?;
        let took = began.elapsed();
        let (words, computing_s): (u64, f64) = serde_json::from_slice(&body)?;
        ensure!(words == BOOKS * (WORDS_A_BOOK + more), "wrong result: {words} words");
        if more >= warm_up_runs {
            whole.push(took.as_secs_f64() * 1e3);
            between.push((took - Duration::from_secs_f64(computing_s)).as_secs_f64() * 1e3);
        }
    }
    Ok(Times { run_ms: percentile(&mut whole, 50), between_ms: percentile(&mut between, 50) })
}
