//! Damaged workflows give a sound graph or a placed error, never a panic.
//! `LEVADA_MUTATIONS` sets how many are tried.

use std::panic::catch_unwind;

use crate::expressions::{EXPRESSIONS, input, rows};
use crate::{cases, graphs, mistakes, parse, with_expression};

#[rustfmt::skip]
const PIECES: &[&str] = &[
    "${", "$${", "}", "{", "[", "]", "(", ")", ": ", "- ", " #", "\"", "'", "'''", "\\", "\\u", "\n",
    "\r", "\t", "  ", "&a ", "*a", "<<: ", "!", "?", ".?", ".", ",", "|", ">-", "é", "😀", "\0",
    "\u{feff}", "\u{2028}", "-", "0", "1e999", "9223372036854775808", "u", "b'", "r'", "null", "a",
    "input", "run", ".map(x, ", "has(", " in ", "&&", "`", "//", "---\n",
];

fn mutate(source: &str, random: &mut fastrand::Rng) -> String {
    let mut text = source.to_owned();
    // Half leave the head alone, so that more of them get as far as the steps.
    let from = if random.bool() { source.find("${").or(source.find("- ")).unwrap_or(0) } else { 0 };
    for _ in 0..random.usize(1..4) {
        let at = text.floor_char_boundary(random.usize(from.min(text.len())..=text.len()));
        let end = text.floor_char_boundary(at + random.usize(1..8));
        let piece = PIECES[random.usize(..PIECES.len())];
        match random.u8(..5) {
            0 => text.replace_range(at..end, ""),
            1 => text.replace_range(at..end, piece),
            2 => text.insert_str(at, piece),
            3 => text = [&text[..end], &text[at..]].concat(),
            _ => {
                let mut lines: Vec<&str> = text.split('\n').collect();
                let count = lines.len();
                lines.swap(random.usize(..count), random.usize(..count));
                text = lines.join("\n");
            }
        }
    }
    text
}

/// Whether the workflow was valid.
fn examine(source: &str) -> bool {
    match parse(source) {
        Ok(workflow) => {
            graphs::assert_sound(&workflow);
            for formula in workflow.graph.ops().flat_map(|(_, op)| op.kind.formulas()) {
                if let Ok(value) = formula.evaluate(&|_| input()) {
                    assert_eq!(value.to_json().err(), None);
                }
            }
            true
        }
        Err(invalid) => {
            let message = invalid.to_string();
            let line: usize = message.split(':').nth(1).unwrap().parse().unwrap();
            assert!(line <= source.split(['\n', '\r']).count(), "{message}");
            assert!((4..=6).contains(&message.lines().count()), "{message}");
            false
        }
    }
}

#[test]
fn no_mutation_panics() {
    let count: u64 = std::env::var("LEVADA_MUTATIONS").map_or(5000, |text| text.parse().unwrap());
    let sources = |file| cases(file).map(|(_, source)| source.to_owned());
    let cheap = rows(EXPRESSIONS).filter(|(code, _)| !code.contains("range"));
    let originals: [Vec<String>; 3] = [
        sources(graphs::FILE).collect(),
        mistakes::FILES.iter().flat_map(|(_, file)| sources(file)).collect(),
        cheap.map(|(code, _)| with_expression(code)).collect(),
    ];
    let valid = (0..count).filter(|seed| {
        let mut random = fastrand::Rng::with_seed(*seed);
        let family = &originals[random.usize(..originals.len())];
        let source = mutate(&family[random.usize(..family.len())], &mut random);
        catch_unwind(|| examine(&source)).unwrap_or_else(|_| panic!("seed {seed}: {source:?}"))
    });
    assert!(valid.count() as u64 > count / 50, "too few mutations reach the graph");
}
