//! What a setting costs, where that is less than one agent differs from the next.

use anyhow::Result;

use crate::samples::{Figure, percentile};

/// `measure` is told whether to have the setting. The first figure is the second times the median
/// of the pairs' ratios, and its spread holds half of them.
pub fn with_and_without(
    pairs: usize,
    measure: impl Fn(bool) -> Result<f64>,
) -> Result<[Figure; 2]> {
    let (mut without, mut ratios) = (Vec::new(), Vec::new());
    for pair in 0..pairs {
        let mut figures = [0.0; 2];
        for side in [pair % 2, 1 - pair % 2] {
            figures[side] = measure(side == 0)?;
        }
        without.push(figures[1]);
        ratios.push(figures[0] / figures[1]);
    }
    let without = percentile(&mut without, 50);
    let [low, value, high] = [25, 50, 75].map(|rank| without * percentile(&mut ratios, rank));
    Ok([Figure { value, spread: Some([low, high]), p99_ms: None }, without.into()])
}

pub const METHOD: &str = "Pairs of agents take turns. The spread holds half of the pairs.";
