//! Regular expressions, compiled once in an evaluation and paid for by their size.

use std::collections::BTreeMap;
use std::sync::Arc;

use regex::{Regex, RegexBuilder};

use super::{Budget, Error, re2};

const MAX_PATTERN_BYTES: usize = 4 << 10;

/// The size limits with which a pattern is compiled, one after another. Its size is known only by
/// trying, so each try allows and costs more.
const COMPILED_BYTES: [usize; 4] = [8 << 10, 128 << 10, 2 << 20, 8 << 20];

/// Visiting this much of a compiled pattern takes about one unit.
const COMPILED_BYTES_A_UNIT: usize = 512;

#[derive(Default)]
pub(super) struct Patterns(BTreeMap<Arc<str>, Compiled>);

struct Compiled {
    regex: Regex,
    /// The size limit within which it compiled.
    bytes: usize,
}

impl Patterns {
    pub fn matches(
        &mut self,
        text: &str,
        pattern: &Arc<str>,
        budget: &mut Budget,
    ) -> Result<bool, Error> {
        if !self.0.contains_key(pattern) {
            self.0.insert(pattern.clone(), compile(pattern, budget)?);
        }
        let Compiled { regex, bytes } = &self.0[pattern];
        // Only the time slice pays for the worst case, in which each byte visits every state.
        budget.slice.pay((text.len() * (bytes / COMPILED_BYTES_A_UNIT)) as u64)?;
        Ok(regex.is_match(text))
    }
}

fn compile(pattern: &str, budget: &mut Budget) -> Result<Compiled, Error> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(format!("a pattern may be at most {} KiB long", MAX_PATTERN_BYTES >> 10).into());
    }
    for bytes in COMPILED_BYTES {
        budget.spend(bytes / 8 + pattern.len() * 50)?;
        // The compiler recurses, on the evaluator's stack.
        match RegexBuilder::new(&re2::translate(pattern)).size_limit(bytes).nest_limit(32).build() {
            Ok(regex) => return Ok(Compiled { regex, bytes }),
            Err(regex::Error::CompiledTooBig(_)) => {}
            Err(error) => {
                let drawing = error.to_string();
                let reason = drawing.rsplit("error: ").next().unwrap_or_default();
                return Err(format!("not a valid pattern: {reason}").into());
            }
        }
    }
    Err("the pattern is too large once compiled; lower its repeat counts".into())
}
