//! From JSON to Python objects.

use crate::encode::plain_length;
use crate::object::{Done, Object, Stop};
use crate::vector::Vector;

/// More than any value has, and little enough for the stack of any thread.
const MAX_DEPTH: u32 = 200;
/// A text of this length is worth the table of keys.
const LONG_TEXT: usize = 1024;
const KEYS: usize = 256;

struct Decoder<'a, 'k> {
    text: &'a [u8],
    at: usize,
    /// Pairs of an offset, and the object that takes the place of the `""` there.
    holes: &'a Object,
    next_hole: Option<(usize, Object)>,
    filled: usize,
    /// The items of the lists that are being read, so that each list is made at its final size.
    items: Vector<Object>,
    /// Recent keys by a hash of their text, so that records share them. It is empty for a short text.
    keys: &'k mut [Option<(&'a [u8], Object)>],
}

/// Returns the value of a JSON text.
pub fn decode(text: &[u8], holes: &Object) -> Done<Object> {
    fn with_keys<const N: usize>(text: &[u8], holes: &Object) -> Done<Object> {
        let mut keys = [const { None }; N];
        let (at, next_hole, filled, items) = (0, hole(holes, 0)?, 0, Vector::new());
        let mut decoder = Decoder { text, at, holes, next_hole, filled, items, keys: &mut keys };
        let value = decoder.value(0)?;
        if decoder.peek().is_none() && decoder.next_hole.is_none() { Ok(value) } else { Err(Stop) }
    }
    if text.len() < LONG_TEXT {
        with_keys::<0>(text, holes)
    } else {
        with_keys::<KEYS>(text, holes)
    }
}

fn hole(holes: &Object, index: usize) -> Done<Option<(usize, Object)>> {
    let Some(hole) = holes.item(index) else { return Ok(None) };
    Ok(Some((hole.item(0).ok_or(Stop)?.as_size()?, hole.item(1).ok_or(Stop)?)))
}

impl<'a> Decoder<'a, '_> {
    /// Skips white space, and returns the next byte.
    fn peek(&mut self) -> Option<u8> {
        while let b' ' | b'\n' | b'\r' | b'\t' = self.text.get(self.at)? {
            self.at += 1;
        }
        Some(self.text[self.at])
    }

    fn skip(&mut self, byte: u8) -> bool {
        let is_next = self.peek() == Some(byte);
        self.at += usize::from(is_next);
        is_next
    }

    fn expect(&mut self, word: &[u8]) -> Done<()> {
        let is_next = self.text[self.at..].starts_with(word);
        is_next.then(|| self.at += word.len()).ok_or(Stop)
    }

    fn value(&mut self, depth: u32) -> Done<Object> {
        match self.peek().ok_or(Stop)? {
            b'"' => match self.next_hole.take_if(|(offset, _)| *offset == self.at) {
                Some((_, filling)) => {
                    self.filled += 1;
                    self.next_hole = hole(self.holes, self.filled)?;
                    self.expect(b"\"\"").map(|()| filling)
                }
                None => self.string(),
            },
            b'{' if depth < MAX_DEPTH => self.map(depth + 1),
            b'[' if depth < MAX_DEPTH => self.list(depth + 1),
            b'n' => self.expect(b"null").and_then(|()| Object::none()),
            b't' => self.expect(b"true").and_then(|()| Object::bool(true)),
            b'f' => self.expect(b"false").and_then(|()| Object::bool(false)),
            _ => self.number(),
        }
    }

    fn list(&mut self, depth: u32) -> Done<Object> {
        self.at += 1;
        let first = self.items.length();
        while !self.skip(b']') {
            if self.items.length() > first && !self.skip(b',') {
                return Err(Stop);
            }
            let item = self.value(depth)?;
            self.items.push(item)?;
        }
        Object::list(self.items.take_from(first))
    }

    fn map(&mut self, depth: u32) -> Done<Object> {
        self.at += 1;
        let (map, mut is_first) = (Object::dict()?, true);
        while !self.skip(b'}') {
            if !core::mem::take(&mut is_first) && !self.skip(b',') || self.peek() != Some(b'"') {
                return Err(Stop);
            }
            let key = self.key()?;
            if !self.skip(b':') {
                return Err(Stop);
            }
            map.insert(&key, &self.value(depth)?)?;
        }
        Ok(map)
    }

    /// Reads a string that has no escapes, if the next one is such.
    fn plain_string(&mut self) -> Option<&'a [u8]> {
        let rest = &self.text[self.at + 1..];
        let (plain, after) = rest.split_at(plain_length(rest));
        (after.first() == Some(&b'"')).then(|| self.at += plain.len() + 2).map(|()| plain)
    }

    fn key(&mut self) -> Done<Object> {
        let Some(plain) = self.plain_string() else { return self.escaped_string() };
        let hash = plain.iter().fold(0u32, |hash, byte| hash.wrapping_mul(31) ^ u32::from(*byte));
        match self.keys.get_mut(hash as usize % KEYS) {
            Some(Some((text, key))) if *text == plain => Ok(key.clone()),
            Some(place) => Ok(place.insert((plain, Object::text(plain)?)).1.clone()),
            None => Object::text(plain),
        }
    }

    fn string(&mut self) -> Done<Object> {
        self.plain_string().map_or_else(|| self.escaped_string(), Object::text)
    }

    fn escaped_string(&mut self) -> Done<Object> {
        let mut bytes = Vector::new();
        self.at += 1;
        loop {
            let rest = &self.text[self.at..];
            let (plain, special) = rest.split_at(plain_length(rest));
            bytes.extend(plain)?;
            self.at += plain.len() + 1;
            let escape = match *special {
                [b'"', ..] => return Object::text(bytes.as_slice()),
                [b'\\', escape, ..] => escape,
                _ => return Err(Stop),
            };
            self.at += 1;
            let character = match escape {
                b'"' | b'\\' | b'/' => escape.into(),
                b'n' => '\n',
                b'r' => '\r',
                b't' => '\t',
                b'b' => '\u{8}',
                b'f' => '\u{c}',
                b'u' => self.code_point()?,
                _ => return Err(Stop),
            };
            bytes.extend(character.encode_utf8(&mut [0; 4]).as_bytes())?;
        }
    }

    /// Reads what follows `\u`, and the second half if it is the first of a surrogate pair.
    fn code_point(&mut self) -> Done<char> {
        let first = self.code_unit()?;
        if let Some(character) = char::from_u32(first.into()) {
            return Ok(character);
        }
        self.expect(b"\\u")?;
        char::decode_utf16([first, self.code_unit()?]).next().and_then(Result::ok).ok_or(Stop)
    }

    fn code_unit(&mut self) -> Done<u16> {
        let digits = self.text.get(self.at..self.at + 4).ok_or(Stop)?;
        self.at += 4;
        let add = |unit: u16, digit: &u8| Some(unit << 4 | char::from(*digit).to_digit(16)? as u16);
        digits.iter().try_fold(0, add).ok_or(Stop)
    }

    fn digits(&mut self) -> Done<&'a [u8]> {
        let rest = &self.text[self.at..];
        let digits = &rest[..rest.iter().take_while(|byte| byte.is_ascii_digit()).count()];
        self.at += digits.len();
        if digits.is_empty() { Err(Stop) } else { Ok(digits) }
    }

    fn number(&mut self) -> Done<Object> {
        let start = self.at;
        let is_negative = self.expect(b"-").is_ok();
        let whole = self.digits()?;
        if whole.len() > 1 && whole[0] == b'0' {
            return Err(Stop);
        }
        let whole_end = self.at;
        if self.expect(b".").is_ok() {
            self.digits()?;
        }
        if self.expect(b"e").or_else(|_| self.expect(b"E")).is_ok() {
            _ = self.expect(b"+").or_else(|_| self.expect(b"-"));
            self.digits()?;
        }
        if self.at > whole_end {
            let text = str::from_utf8(&self.text[start..self.at]).map_err(|_| Stop)?;
            return Object::float(text.parse().map_err(|_| Stop)?);
        }
        let add = |sum: u64, digit: &u8| sum.checked_mul(10)?.checked_add((digit - b'0').into());
        let size = i128::from(whole.iter().try_fold(0, add).ok_or(Stop)?);
        Object::integer(if is_negative { -size } else { size })
    }
}
