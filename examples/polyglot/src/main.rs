//! Drops the lines of a text that repeat an earlier one.

use std::collections::HashSet;

use levada_sdk::{Bytes, Call, Error};
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
struct Arguments {
    text: Bytes,
}

#[derive(Serialize)]
struct Unique {
    text: Bytes,
    dropped: usize,
}

fn unique(Arguments { text }: Arguments, call: &mut Call) -> Result<Unique, Error> {
    let mut kept = call.buffer(text.len())?;
    let (mut seen, mut length, mut dropped) = (HashSet::new(), 0, 0);
    for line in text.split_inclusive(|byte| *byte == b'\n') {
        if seen.insert(line) {
            kept[length..][..line.len()].copy_from_slice(line);
            length += line.len();
        } else {
            dropped += 1;
        }
    }
    kept.truncate(length);
    Ok(Unique { text: kept.into(), dropped })
}

fn main() {
    levada_sdk::serve(unique)
}
