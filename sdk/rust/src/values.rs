//! Values on the wire, and as serde sees them.
//!
//! To serde, bytes are a map from a random mark to an index into the call's table of bytes. So they
//! keep their place even on their way through a `serde_json::Value`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use crate::bytes::{Bytes, Place};
use crate::channel::{Channel, misfit, take, take_u32};

const HOLE: &[u8] = b"\"\"";
const BYTES_PART: i32 = -1;

thread_local! {
    /// The current call's mark and table of bytes, or `None` between calls.
    static TABLE: RefCell<Option<(String, Vec<Bytes>)>> = const { RefCell::new(None) };
}

pub fn begin_call(mark: String) {
    TABLE.set(Some((mark, Vec::new())));
}

pub fn end_call() -> (String, Vec<Bytes>) {
    TABLE.take().unwrap_or_default()
}

fn stand_in(bytes: Bytes) -> Option<BTreeMap<String, usize>> {
    TABLE.with_borrow_mut(|table| {
        let (mark, table) = table.as_mut()?;
        table.push(bytes);
        Some([(mark.clone(), table.len() - 1)].into())
    })
}

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let outside =
            || ser::Error::custom("`Bytes` can be serialized only in a call, on its thread");
        stand_in(self.clone()).ok_or_else(outside)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let found = serde_json::Value::deserialize(deserializer)?;
        let find = |(mark, table): &(String, Vec<Bytes>)| {
            table.get(found.get(mark)?.as_u64()? as usize).cloned()
        };
        TABLE
            .with_borrow(|table| find(table.as_ref()?))
            .ok_or_else(|| de::Error::custom("expected bytes"))
    }
}

/// Reads a part and those that fill its holes. Returns the offset of its own hole, and its JSON.
pub fn read(body: &mut &[u8], channel: &Channel) -> io::Result<(usize, Vec<u8>)> {
    let (holes, offset, number) =
        (i32::from_le_bytes(take(body)?), take_u32(body)?, take_u32(body)?);
    let length = u64::from_le_bytes(take(body)?) as usize;
    let contents = match number {
        0 => body.split_off(..length).ok_or_else(misfit)?.to_vec().into(),
        _ => Bytes(channel.place(number, length)?),
    };
    let (mut json, mut copied) = (Vec::new(), 0);
    if holes == BYTES_PART {
        serde_json::to_writer(&mut json, &stand_in(contents).ok_or_else(misfit)?)?;
        return Ok((offset as usize, json));
    }
    for _ in 0..holes {
        let (hole, filling) = read(body, channel)?;
        json.extend_from_slice(contents.get(copied..hole).ok_or_else(misfit)?);
        json.extend(filling);
        copied = hole + HOLE.len();
    }
    json.extend_from_slice(contents.get(copied..).ok_or_else(misfit)?);
    Ok((offset as usize, json))
}

/// Ends the call, and encodes its result. None of the call's other values may be alive, or their
/// buffers would look held.
pub fn write(json: &[u8], channel: &mut Channel) -> io::Result<Vec<u8>> {
    let ((mark, table), mut text, mut fillings, mut copied) =
        (end_call(), Vec::new(), Vec::new(), 0);
    let opening = format!("{{\"{mark}\":");
    for start in memchr::memmem::find_iter(json, &opening) {
        let digits =
            json[start + opening.len()..].split(|byte| *byte == b'}').next().unwrap_or_default();
        let Some(bytes) =
            str::from_utf8(digits).ok().and_then(|digits| table.get(digits.parse::<usize>().ok()?))
        else {
            continue;
        };
        text.extend_from_slice(&json[copied..start]);
        fillings.push((BYTES_PART, text.len() as u32, bytes.clone()));
        text.extend_from_slice(HOLE);
        copied = start + opening.len() + digits.len() + 1;
    }
    text.extend_from_slice(&json[copied..]);
    drop(table);
    let mut value = (fillings.len() as u32 + 1).to_le_bytes().to_vec();
    for (holes, offset, mut bytes) in
        [(fillings.len() as i32, 0, text.into())].into_iter().chain(fillings)
    {
        let is_its_own = matches!(&bytes.0, Place::Shared(mapping, _) if Arc::strong_count(mapping) == 2 && channel.granted.contains(&mapping.number));
        if !is_its_own {
            let mut copy = channel.allocate(bytes.len())?;
            copy.copy_from_slice(&bytes);
            bytes = copy.into();
        }
        let number = if let Place::Shared(mapping, _) = &bytes.0 { mapping.number } else { 0 };
        value.extend([holes.to_le_bytes(), offset.to_le_bytes(), number.to_le_bytes()].concat());
        value.extend((bytes.len() as u64).to_le_bytes());
        value.extend_from_slice(if number == 0 { &bytes } else { &[] });
    }
    Ok(value)
}
