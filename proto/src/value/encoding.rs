//! Recognises text that is not UTF-8, so that an error can name its encoding.

/// Returns `UTF-16` or `UTF-32` if the text begins with the byte order mark of one. UTF-16 with no
/// mark is known by the zeros in its first characters.
pub fn wide_encoding(text: &[u8]) -> Option<&'static str> {
    match text {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => Some("UTF-32"),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Some("UTF-16"),
        [b'\t'..=b'~', 0, 1..=0xff, 0, ..] | [0, b'\t'..=b'~', 0, 1..=0xff, ..] => Some("UTF-16"),
        _ => None,
    }
}
