//! Hides an instance's secrets in what it prints and raises.

use std::sync::Arc;

use levada_proto::Failure;

/// The shortest text that is hidden. Hiding shorter ones would spoil more text than it protects.
const SHORTEST_HIDDEN: usize = 4;

/// The texts to hide, longest first.
#[derive(Clone, Default)]
pub(crate) struct Mask(Arc<[String]>);

impl Mask {
    /// Makes a mask that hides each line of each value, as logs pass line by line.
    pub fn new<'a>(values: impl Iterator<Item = &'a String>) -> Self {
        let lines = values.flat_map(|value| value.lines()).map(str::trim);
        let mut hidden: Vec<String> =
            lines.filter(|line| line.len() >= SHORTEST_HIDDEN).map(Into::into).collect();
        hidden.sort_by_key(|line| std::cmp::Reverse(line.len()));
        Self(hidden.into())
    }

    pub fn failure(&self, mut failure: Box<Failure>) -> Box<Failure> {
        for text in failure.types.iter_mut().chain([&mut failure.message]).chain(&mut failure.trace)
        {
            *text = self.text(std::mem::take(text));
        }
        failure
    }

    /// Returns where to break a line that has not ended, so that no secret is cut in two.
    pub fn safe_break(&self, line: &[u8]) -> usize {
        let place = line.len().saturating_sub(self.0.first().map_or(0, String::len));
        let end_if_cut = |hidden: &String| {
            let mut starts = place.saturating_sub(hidden.len() - 1)..place;
            Some(starts.rfind(|at| line[*at..].starts_with(hidden.as_bytes()))? + hidden.len())
        };
        self.0.iter().filter_map(end_if_cut).max().unwrap_or(place)
    }

    pub fn text(&self, text: String) -> String {
        self.0.iter().fold(text, |text, hidden| text.replace(hidden, "***"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_break_in_a_line_lets_a_secret_through() {
        let mask = Mask::new(["sesame", "abab"].map(String::from).iter());
        let line = "one sesame two abab sesamesesame three";
        for read in 0..=line.len() {
            let (first, rest) = line.split_at(mask.safe_break(&line.as_bytes()[..read]));
            let whole = mask.text(first.into()) + &mask.text(rest.into());
            assert_eq!(whole, "one *** two *** ****** three", "after {read} bytes");
        }
    }
}
