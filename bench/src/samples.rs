//! From timings to figures.

/// One stretch of measurement. It holds at least one run.
pub struct Samples {
    pub latencies_s: Vec<f64>,
    pub elapsed_s: f64,
}

#[derive(Clone, Copy)]
pub struct Summary {
    pub median_ms: f64,
    pub p99_ms: f64,
    pub runs_per_second: f64,
}

impl Samples {
    pub fn summary(mut self) -> Summary {
        Summary {
            median_ms: percentile(&mut self.latencies_s, 50) * 1e3,
            p99_ms: percentile(&mut self.latencies_s, 99) * 1e3,
            runs_per_second: self.latencies_s.len() as f64 / self.elapsed_s,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Figure {
    /// In its row's unit.
    pub value: f64,
    pub spread: Option<[f64; 2]>,
    pub p99_ms: Option<f64>,
}

impl From<f64> for Figure {
    fn from(value: f64) -> Self {
        Self { value, spread: None, p99_ms: None }
    }
}

impl Figure {
    /// The median, so that one disturbed round counts for nothing.
    pub fn of(rounds: impl IntoIterator<Item = f64>) -> Self {
        let mut rounds = Vec::from_iter(rounds);
        let [lowest, value, highest] = [0, 50, 100].map(|rank| percentile(&mut rounds, rank));
        Self { value, spread: (rounds.len() > 1).then_some([lowest, highest]), p99_ms: None }
    }

    /// From the times of single runs.
    pub fn of_runs(times_ms: &[f64]) -> Self {
        let p99_ms = Some(percentile(&mut times_ms.to_vec(), 99));
        Self { p99_ms, ..Self::of(times_ms.iter().copied()) }
    }

    pub fn latency(rounds: &[Summary]) -> Self {
        Self::with_p99(rounds, |round| round.median_ms)
    }

    pub fn rate(rounds: &[Summary]) -> Self {
        Self::with_p99(rounds, |round| round.runs_per_second)
    }

    fn with_p99(rounds: &[Summary], value: fn(&Summary) -> f64) -> Self {
        let p99_ms = Some(Self::of(rounds.iter().map(|round| round.p99_ms)).value);
        Self { p99_ms, ..Self::of(rounds.iter().map(value)) }
    }
}

/// By nearest rank, so the result is always a value that was measured.
pub fn percentile(values: &mut [f64], percent: usize) -> f64 {
    let rank = (values.len() * percent).div_ceil(100);
    *values.select_nth_unstable_by(rank.saturating_sub(1), f64::total_cmp).1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_take_the_nearest_rank() {
        let mut values: Vec<f64> = (1..=200).rev().map(f64::from).collect();
        assert_eq!(percentile(&mut values, 99), 198.0);
        assert_eq!(percentile(&mut [7.0], 99), 7.0);
        let figure = Figure::of([9.0, 1.0, 2.0]);
        assert_eq!((figure.value, figure.spread), (2.0, Some([1.0, 9.0])));
    }
}
