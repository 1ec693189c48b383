//! Patterns of workflows' names, such as `data-*`.

use std::fmt;

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

const MAX_BYTES: usize = 100;

/// A workflow's name, in which `*` stands for any characters.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pattern(String);

impl Pattern {
    /// Checks a pattern that a user has written. An error is a sentence.
    pub fn new(text: &str) -> Result<Self, String> {
        let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "_-*".contains(c));
        if is_plain && (1..=MAX_BYTES).contains(&text.len()) {
            return Ok(Self(text.to_owned()));
        }
        Err(format!(
            "a pattern of workflows has up to {MAX_BYTES} letters, digits, `_`, `-` and `*`, as in `data-*`"
        ))
    }

    /// Returns the pattern that matches every workflow.
    pub fn any() -> Self {
        Self("*".into())
    }

    pub fn matches(&self, workflow: &str) -> bool {
        self.name().map_or_else(|| WildMatch::new(&self.0).matches(workflow), |own| own == workflow)
    }

    /// Returns true if every name that `other` matches is matched by this too.
    pub fn covers(&self, other: &Self) -> bool {
        // Only a `*` here can match a `*` there.
        self.matches(&other.0)
    }

    /// Returns the one name that it matches, if it has no `*`.
    pub fn name(&self) -> Option<&str> {
        Some(&*self.0).filter(|text| !text.contains('*'))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every text of up to `length` of those characters.
    fn texts(characters: &str, length: usize) -> Vec<String> {
        let shorter = if length > 1 { texts(characters, length - 1) } else { Vec::new() };
        let starts = shorter.iter().map(String::as_str).chain([""]);
        starts.flat_map(|start| characters.chars().map(move |c| format!("{start}{c}"))).collect()
    }

    #[test]
    fn a_pattern_covers_another_only_if_it_matches_all_its_names() {
        let (patterns, names) = (texts("ab*", 3), texts("abc", 4));
        let patterns = Vec::from_iter(patterns.iter().map(|text| Pattern::new(text).unwrap()));
        for (wide, narrow) in patterns.iter().flat_map(|a| patterns.iter().map(move |b| (a, b))) {
            let has_all = names.iter().all(|name| wide.matches(name) || !narrow.matches(name));
            assert_eq!(wide.covers(narrow), has_all, "{wide} and {narrow}");
        }
    }
}
