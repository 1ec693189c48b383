//! Hides secrets in bytes.

use std::collections::BTreeSet;

use aho_corasick::{AhoCorasick, MatchKind};
use levada_proto::Blob;

/// The bytes of one code unit in UTF-8, UTF-16 and UTF-32. NumPy keeps its strings in the last.
const UNIT_BYTES: [usize; 3] = [1, 2, 4];

/// Finds each text in each encoding of `UNIT_BYTES`, little-endian.
pub(super) struct ByteSearcher(AhoCorasick);

impl ByteSearcher {
    pub fn new(texts: &BTreeSet<String>) -> Self {
        let encodings = |text: &String| {
            let utf16 = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let utf32 = text.chars().flat_map(|it| u32::from(it).to_le_bytes()).collect();
            [text.as_bytes().to_vec(), utf16, utf32]
        };
        let patterns = texts.iter().flat_map(encodings);
        let searcher =
            AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(patterns);
        Self(searcher.expect("secrets are small"))
    }

    /// Puts a star in place of each code unit of a secret, so that an array or a table keeps its
    /// layout. Returns None if there is no secret.
    pub fn mask(&self, bytes: &[u8]) -> Option<Blob> {
        let mut masked = None;
        for found in self.0.find_iter(bytes) {
            let secret = &mut masked.get_or_insert_with(|| bytes.to_vec())[found.range()];
            let unit_bytes = UNIT_BYTES[found.pattern().as_usize() % UNIT_BYTES.len()];
            secret.fill(0);
            secret.iter_mut().step_by(unit_bytes).for_each(|byte| *byte = b'*');
        }
        masked.map(Blob::from)
    }
}
