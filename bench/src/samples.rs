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

impl Summary {
    /// The median of each figure, so that one disturbed round counts for nothing.
    pub fn across(rounds: &[Self]) -> Self {
        let median = |figure: fn(&Self) -> f64| {
            percentile(&mut rounds.iter().map(figure).collect::<Vec<_>>(), 50)
        };
        Self {
            median_ms: median(|round| round.median_ms),
            p99_ms: median(|round| round.p99_ms),
            runs_per_second: median(|round| round.runs_per_second),
        }
    }
}

/// By nearest rank, so the result is always a value that was measured.
pub fn percentile(values: &mut [f64], percent: usize) -> f64 {
    let rank = (values.len() * percent).div_ceil(100);
    *values.select_nth_unstable_by(rank - 1, f64::total_cmp).1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_take_the_nearest_rank() {
        let mut values: Vec<f64> = (1..=200).rev().map(f64::from).collect();
        assert_eq!(percentile(&mut values, 99), 198.0);
        assert_eq!(percentile(&mut [9.0, 1.0, 2.0], 50), 2.0);
        assert_eq!(percentile(&mut [7.0], 99), 7.0);
    }
}
