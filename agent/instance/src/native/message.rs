//! Decodes what an instance sends, and trusts none of it.
//!
//! The fuzzer compiles this file by itself, so it uses nothing else of the agent's.

use std::io;

use bytes::{Buf, Bytes};
use levada_proto::limits::{INLINE_BYTES, VALUE_PARTS};
use levada_proto::value::{Part, PartKind, ValueError};
use levada_proto::{Blob, Failure, FailureKind, Value};
use serde::Deserialize;
use serde::de::IgnoredAny;

pub const HEADER_BYTES: usize = 5;
pub const PART_HEADER_BYTES: usize = 20;

const READY: u8 = 16;
const ALLOC: u8 = 17;
const RETURN: u8 = 18;
const RAISE: u8 = 19;
const PRINT: u8 = 20;

/// The `holes` of a part that is bytes, and of one that gives the next a format.
pub const BYTES_PART: i32 = -1;
pub const FORMAT_PART: i32 = -2;

const MAX_READY_BYTES: usize = 4 << 10;
const MAX_PRINT_BYTES: usize = 64 << 10;
const MAX_RAISE_BYTES: usize = 1 << 20;
/// The most buffers that an instance may claim to hold, which is more than the store ever has.
const MAX_HELD: usize = 1 << 16;

/// What an instance can do beyond the protocol's first form.
#[derive(Clone, Copy, Default)]
pub struct Abilities {
    pub control: bool,
    pub formats: bool,
    pub lanes: bool,
    pub ring: bool,
}

pub enum Message {
    Ready(Abilities),
    /// What the call on this lane has printed.
    Print(Bytes),
    Alloc(Vec<u64>),
    /// The call's result, and the sorted ids of the buffers that the function still holds. `result`
    /// is an error if it is well formed, but over a limit.
    Return {
        held: Vec<u32>,
        result: Result<Vec<SentPart>, ValueError>,
    },
    Raise {
        held: Vec<u32>,
        failure: Box<Failure>,
    },
}

pub struct SentPart {
    pub kind: PartKind,
    pub offset: u32,
    pub contents: Contents,
}

pub enum Contents {
    Inline(Bytes),
    /// The part is in this buffer, which holds no other part and is not in `held`.
    Buffer {
        id: u32,
        length: usize,
    },
}

pub fn broken(what: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.into())
}

/// Decodes a frame's kind and length, so that a bad frame is refused before its body is read.
pub fn header(bytes: [u8; HEADER_BYTES], max_return_bytes: usize) -> io::Result<(u8, usize)> {
    let (length, kind) = ((&bytes[..]).get_u32_le() as usize, bytes[4]);
    let most = match kind {
        READY => MAX_READY_BYTES,
        PRINT => MAX_PRINT_BYTES,
        ALLOC => (VALUE_PARTS + 1) * size_of::<u64>(),
        RETURN => max_return_bytes,
        RAISE => MAX_RAISE_BYTES,
        _ => return Err(unknown_kind()),
    };
    if length > most {
        return Err(broken(format!("it began a message of {length} bytes, where {most} may come")));
    }
    Ok((kind, length))
}

pub fn decode(kind: u8, mut body: Bytes) -> io::Result<Message> {
    match kind {
        READY => abilities(&body).map(Message::Ready),
        PRINT => Ok(Message::Print(body)),
        ALLOC => match body.as_chunks() {
            (sizes, []) => {
                Ok(Message::Alloc(sizes.iter().map(|s| u64::from_le_bytes(*s)).collect()))
            }
            _ => Err(cut_short(())),
        },
        RETURN => {
            let held = held_list(&mut body)?;
            Ok(Message::Return { result: parts(body, &held)?, held })
        }
        RAISE => Ok(Message::Raise { held: held_list(&mut body)?, failure: raised(&body)? }),
        _ => Err(unknown_kind()),
    }
}

/// Builds the value of a `Return`, once its buffers have been looked up.
pub fn value(parts: Vec<Part>) -> io::Result<Result<Value, ValueError>> {
    // Small JSON is pasted unparsed into other calls' arguments, where `1, "admin": true` would
    // be more than a value. Large JSON always stays a part of its own.
    if let Some(Part { blob: Blob::Heap(text), .. }) = parts.first()
        && text.len() <= INLINE_BYTES
        && !str::from_utf8(text).is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok())
    {
        return Err(broken("it returned something that is not JSON"));
    }
    match Value::from_parts(parts) {
        Err(error @ ValueError::BadParts) => Err(broken(error.to_string())),
        value => Ok(value),
    }
}

fn parts(mut body: Bytes, held: &[u32]) -> io::Result<Result<Vec<SentPart>, ValueError>> {
    let count = body.try_get_u32_le().map_err(cut_short)? as usize;
    if count == 0 || count > body.len() / PART_HEADER_BYTES {
        return Err(cut_short(()));
    } else if count > VALUE_PARTS + 1 {
        return Ok(Err(ValueError::TooManyParts));
    }
    let (mut parts, mut buffers) = (Vec::with_capacity(count), Vec::new());
    let (mut wanted, mut follows_format) = (1, false);
    for index in 0..count {
        let mut header = take(&mut body, PART_HEADER_BYTES)?;
        let (holes, offset) = (header.get_i32_le(), header.get_u32_le());
        let (id, length) = (header.get_u32_le(), header.get_u64_le() as usize);
        let bad_parts = || broken(ValueError::BadParts.to_string());
        let kind = match (index, holes) {
            (0, 0..) => PartKind::Json { holes: holes as u32 },
            (1.., BYTES_PART) => PartKind::Bytes,
            (1.., FORMAT_PART) if id == 0 && !follows_format => {
                let format = Part::of_format(&take(&mut body, length)?, offset);
                let Ok(Part { kind, blob: Blob::Heap(text), .. }) = format else {
                    return Err(bad_parts());
                };
                parts.push(SentPart { kind, offset, contents: Contents::Inline(text) });
                (wanted, follows_format) = (wanted + 1, true);
                continue;
            }
            _ => return Err(bad_parts()),
        };
        (wanted, follows_format) = (wanted + holes.max(0) as usize, false);
        let contents = if id == 0 {
            Contents::Inline(take(&mut body, length)?)
        } else {
            buffers.push(id);
            Contents::Buffer { id, length }
        };
        parts.push(SentPart { kind, offset, contents });
    }
    if wanted != count {
        return Err(broken(ValueError::BadParts.to_string()));
    }
    // Inline parts keep the whole frame alive, so padding would take memory that nothing counts.
    if body.has_remaining() {
        return Err(broken("it sent more than its result"));
    }
    // Small parts are copied out of their buffers, so a buffer named often could fill the memory.
    buffers.sort_unstable();
    if !buffers.is_sorted_by(|a, b| a < b)
        || buffers.iter().any(|id| held.binary_search(id).is_ok())
    {
        return Err(not_its_memory());
    }
    Ok(Ok(parts))
}

fn abilities(json: &[u8]) -> io::Result<Abilities> {
    #[derive(Default, Deserialize)]
    struct Ready {
        abilities: Vec<String>,
    }
    let ready = if json.is_empty() { Ok(Ready::default()) } else { serde_json::from_slice(json) };
    let ready =
        ready.map_err(|_| broken("it said that it was ready in a way that cannot be read"))?;
    let has = |name: &str| ready.abilities.iter().any(|listed| listed == name);
    Ok(Abilities {
        control: has("control"),
        formats: has("formats"),
        lanes: has("lanes"),
        ring: has("ring"),
    })
}

fn held_list(body: &mut Bytes) -> io::Result<Vec<u32>> {
    let count = body.try_get_u32_le().map_err(cut_short)? as usize;
    if count > MAX_HELD {
        return Err(broken("it claims more buffers than there are"));
    }
    let held = (0..count).map(|_| body.try_get_u32_le().map_err(cut_short));
    let mut held: Vec<u32> = held.collect::<io::Result<_>>()?;
    held.sort_unstable();
    Ok(held)
}

fn raised(json: &[u8]) -> io::Result<Box<Failure>> {
    #[derive(Deserialize)]
    struct Raise {
        types: Vec<String>,
        message: String,
        trace: Option<String>,
        retry_after: Option<f64>,
    }
    let Raise { types, message, trace, retry_after } = serde_json::from_slice(json)
        .map_err(|_| broken("it described an exception in a way that cannot be read"))?;
    let data = retry_after.map(|seconds| Value::record([("retry_after", Value::Float(seconds))]));
    Ok(Box::new(Failure {
        types,
        trace,
        data: data.unwrap_or_default(),
        ..*Failure::new(FailureKind::Exception, message)
    }))
}

fn take(body: &mut Bytes, length: usize) -> io::Result<Bytes> {
    if length > body.len() { Err(cut_short(())) } else { Ok(body.split_to(length)) }
}

pub fn not_its_memory() -> io::Error {
    broken("it returned memory that was not its to give")
}

fn unknown_kind() -> io::Error {
    broken("it sent a message of an unknown kind")
}

fn cut_short<E>(_: E) -> io::Error {
    broken("it sent a message that was cut short")
}
