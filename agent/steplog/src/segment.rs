//! The bytes of a segment: a header, and then entries.
//!
//! An entry is a `u32` length, a CRC-32, and that many bytes of postcard: its run's id, and what is
//! recorded. A segment ends at the first entry that is cut short or damaged.
//!
//! Format 2 added the number of the redrive at the end of each step and line. Format 1 is still
//! read.

use levada_proto::RunId;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::run_set::RunSet;

/// The header that begins each segment. It ends in the format's number. A segment with an unknown
/// header is skipped, so these bytes must never change.
pub(crate) const HEADER: &[u8] = b"levada chronicle 2\n";
const HEADER_1: &[u8] = b"levada chronicle 1\n";

pub(crate) fn append(segment: &mut Vec<u8>, run: RunId, entry: &impl Serialize) {
    let start = segment.len();
    segment.extend([0; 8]);
    postcard::to_io(&(run, entry), &mut *segment).expect("a vector takes anything");
    let (head, body) = segment[start..].split_at_mut(8);
    head[..4].copy_from_slice(&(body.len() as u32).to_le_bytes());
    head[4..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
}

/// Returns a segment's entries, each as the offset of its end, its run and its bytes.
pub(crate) fn entries(segment: &[u8]) -> impl Iterator<Item = (usize, RunId, &[u8])> {
    let mut rest =
        segment.strip_prefix(HEADER).or(segment.strip_prefix(HEADER_1)).unwrap_or_default();
    std::iter::from_fn(move || {
        let mut word = || Some(u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?));
        let (length, checksum) = (word()?, word()?);
        let body = rest.split_off(..length as usize);
        let body = body.filter(|body| crc32fast::hash(body) == checksum)?;
        let (run, entry) = postcard::take_from_bytes(body).ok()?;
        Some((segment.len() - rest.len(), run, entry))
    })
}

/// Decodes one of the segment's `entries`.
pub(crate) fn decode<T: DeserializeOwned>(segment: &[u8], entry: &[u8]) -> Option<T> {
    if segment.starts_with(HEADER_1) {
        // A zero byte supplies the missing last field, as redrive 0.
        return postcard::from_bytes(&[entry, &[0]].concat()).ok();
    }
    postcard::from_bytes(entry).ok()
}

/// Returns the runs of the entries that end after `offset`.
pub(crate) fn runs_after(segment: &[u8], offset: usize) -> RunSet {
    entries(segment).filter(|(end, ..)| *end > offset).map(|(_, run, _)| run).collect()
}
