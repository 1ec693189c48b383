//! From Python objects to JSON, with the limits checked on the way.

use crate::numbers::{write_float, write_integer};
use crate::object::{Done, Kind, Object, Stop};
use crate::vector::Vector;

const MAX_DEPTH: u32 = 100;

struct Encoder<'a> {
    text: Vector<u8>,
    /// For each hole, a pair of its offset and its piece.
    holes: Option<Object>,
    stand_in: &'a Object,
    piece_class: &'a Object,
}

/// Returns the value's JSON, and its holes or None. `stand_in` is called with each object of another
/// class, and gives what to write in its place. A `piece_class` leaves a hole.
pub fn encode(value: &Object, stand_in: &Object, piece_class: &Object) -> Done<Object> {
    let mut encoder = Encoder { text: Vector::new(), holes: None, stand_in, piece_class };
    encoder.value(value, 0)?;
    let holes = encoder.holes.take().map_or_else(Object::none, Ok)?;
    Object::pair(&Object::bytes(encoder.text.as_slice())?, &holes)
}

impl Encoder<'_> {
    fn value(&mut self, value: &Object, depth: u32) -> Done<()> {
        match value.kind() {
            Kind::Text(text) => self.string(text.utf8()?),
            Kind::Integer(number) => write_integer(&mut self.text, number.as_integer()?),
            Kind::Float(number) => write_float(&mut self.text, number),
            Kind::None => self.text.extend(b"null"),
            Kind::Bool(true) => self.text.extend(b"true"),
            Kind::Bool(false) => self.text.extend(b"false"),
            Kind::Other if value.is_of(self.piece_class) => self.hole(value),
            _ if depth == MAX_DEPTH => Err(Stop),
            Kind::List | Kind::Tuple => self.list(value, depth + 1),
            Kind::Dict => self.map(value, depth + 1),
            // This counts as a level, so that a chain of stand-ins ends too.
            Kind::Other => self.value(&self.stand_in.call(value)?, depth + 1),
        }
    }

    fn list(&mut self, list: &Object, depth: u32) -> Done<()> {
        self.text.push(b'[')?;
        let mut index = 0;
        while let Some(item) = list.item(index) {
            if index > 0 {
                self.text.push(b',')?;
            }
            self.value(&item, depth)?;
            index += 1;
        }
        self.text.push(b']')
    }

    fn map(&mut self, map: &Object, depth: u32) -> Done<()> {
        self.text.push(b'{')?;
        // Keys of different classes could be the same as text.
        let mut are_numbers = None;
        for (key, value) in map.entries() {
            if are_numbers.is_some() {
                self.text.push(b',')?;
            }
            match key.kind() {
                Kind::Text(key) if are_numbers.replace(false) != Some(true) => {
                    self.string(key.utf8()?)?
                }
                Kind::Integer(key) if are_numbers.replace(true) != Some(false) => {
                    self.text.push(b'"')?;
                    write_integer(&mut self.text, key.as_integer()?)?;
                    self.text.push(b'"')?
                }
                _ => return Err(Stop),
            }
            self.text.push(b':')?;
            self.value(&value, depth)?;
        }
        self.text.push(b'}')
    }

    fn string(&mut self, mut rest: &[u8]) -> Done<()> {
        self.text.push(b'"')?;
        loop {
            let (plain, special) = rest.split_at(plain_length(rest));
            self.text.extend(plain)?;
            let Some((&byte, after)) = special.split_first() else { return self.text.push(b'"') };
            let hex = |digit: u8| b"0123456789abcdef"[usize::from(digit & 15)];
            match byte {
                b'"' | b'\\' => self.text.extend(&[b'\\', byte]),
                b'\n' => self.text.extend(b"\\n"),
                b'\r' => self.text.extend(b"\\r"),
                b'\t' => self.text.extend(b"\\t"),
                8 => self.text.extend(b"\\b"),
                12 => self.text.extend(b"\\f"),
                _ => self.text.extend(&[b'\\', b'u', b'0', b'0', hex(byte >> 4), hex(byte)]),
            }?;
            rest = after;
        }
    }

    fn hole(&mut self, piece: &Object) -> Done<()> {
        let hole = Object::pair(&Object::integer(self.text.length() as i128)?, piece)?;
        match &self.holes {
            Some(holes) => holes.append(&hole)?,
            None => self.holes = Some(Object::list([hole].into_iter())?),
        }
        self.text.extend(b"\"\"")
    }
}

/// Returns how many bytes at the start stand in a JSON string as they are.
pub fn plain_length(bytes: &[u8]) -> usize {
    let is_special = |byte: u8| byte < 0x20 || byte == b'"' || byte == b'\\';
    // A whole block is tested without a branch, which the compiler turns into vector instructions.
    let is_plain =
        |block: &&[u8; 16]| !block.iter().fold(false, |any, byte| any | is_special(*byte));
    let skipped = 16 * bytes.as_chunks().0.iter().take_while(is_plain).count();
    skipped + bytes[skipped..].iter().take_while(|byte| !is_special(**byte)).count()
}
