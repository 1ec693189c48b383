//! What a function needs of its node: `node_labels`, `devices` and `volumes`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::surroundings::{PlacedFile, check_place};
use crate::mistake::{Mistake, Span};
use crate::yaml::{Entry, Node};

/// The most labels, kinds of device, or volumes that a function lists.
const MAX_ENTRIES: usize = 100;
const MAX_NAME_BYTES: usize = 100;

/// A node's volume, and the path at which instances see it.
#[derive(Clone, Debug)]
pub struct PlacedVolume {
    pub name: String,
    pub at: PathBuf,
    span: Span,
}

/// Checks a label's name or value, a kind of device, or a volume's name. An error is a sentence.
pub fn check_offered_name(name: &str) -> Result<(), String> {
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-./".contains(c));
    if is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Ok(());
    }
    Err(format!(
        "`{name}` must be 1 to {MAX_NAME_BYTES} of the letters a to z, digits, `_`, `-`, `.` and `/`"
    ))
}

pub(super) fn labels(node: &Node) -> Result<BTreeMap<String, String>, Mistake> {
    let label = |entry: &Entry| Ok((key(entry)?, word(&entry.value, "a label's value")?));
    entries(node, "`node_labels`")?.iter().map(label).collect()
}

pub(super) fn devices(node: &Node) -> Result<BTreeMap<String, u32>, Mistake> {
    let count = |entry: &Entry| Ok((key(entry)?, entry.value.count("a number of devices", 1)?));
    entries(node, "`devices`")?.iter().map(count).collect()
}

pub(super) fn volumes(node: &Node) -> Result<Vec<PlacedVolume>, Mistake> {
    let mut volumes = Vec::<PlacedVolume>::new();
    for Entry { key, key_span, value } in entries(node, "`volumes`")? {
        let at = check_place(key.as_ref(), key_span, volumes.iter().map(|volume| &*volume.at))
            .map_err(|mistake| mistake.help("write the path first, as in `/data: genomes`"))?;
        let name = word(value, "a volume's name")?;
        volumes.push(PlacedVolume { name, at, span: key_span.clone() });
    }
    Ok(volumes)
}

pub(super) fn check_overlaps(
    volumes: &[PlacedVolume],
    files: &[PlacedFile],
) -> Result<(), Mistake> {
    volumes.iter().try_for_each(|PlacedVolume { at, span, .. }| {
        check_place(at, span, files.iter().map(|file| &*file.at)).map(drop)
    })
}

fn entries<'a>(node: &'a Node, what: &str) -> Result<&'a [Entry], Mistake> {
    match node.entries(what)? {
        entries if entries.len() <= MAX_ENTRIES => Ok(entries),
        _ => Err(node.mistake(format!("{what} may have at most {MAX_ENTRIES} entries"))),
    }
}

fn key(Entry { key, key_span, .. }: &Entry) -> Result<String, Mistake> {
    check_offered_name(key).map(|()| key.clone()).map_err(|why| Mistake::new(key_span.clone(), why))
}

fn word(node: &Node, what: &str) -> Result<String, Mistake> {
    let word = node.word(what)?;
    check_offered_name(&word).map(|()| word).map_err(|why| node.mistake(why))
}
