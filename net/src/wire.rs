//! A message on a QUIC stream: a frame with its kind and the outline of its value, and then the
//! value's bytes.

use std::io;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::link::{put_frame, read_frame};
use levada_proto::limits::{INLINE_BYTES, VALUE_PARTS};
use levada_proto::peer::{Kept, Message, MessageKind, Sequence};
use levada_proto::value::{Part, PartKind};
use levada_proto::{Blob, Failure, FailureKind, PlanId, Value};

/// Where the parts of values go.
pub trait Destination {
    /// Reads a part. The part is consumed even if there is no room, which the inner error explains.
    fn receive(
        &self,
        stream: &mut (impl AsyncRead + Send + Unpin),
        length: usize,
    ) -> impl Future<Output = io::Result<Result<Blob, String>>> + Send;
}

#[derive(Serialize, Deserialize)]
struct Outline {
    sequence: Sequence,
    kind: MessageKind,
    /// Each part's kind, offset and contents. An empty list stands for null.
    parts: Vec<(PartKind, u32, Contents)>,
}

#[derive(Serialize, Deserialize)]
enum Contents {
    /// This many bytes follow the head, in the order of the parts.
    Follow(u64),
    /// The same bytes as the earlier part with this index.
    Repeat(u32),
}

/// Appends a message's head, and returns the bytes that must follow it.
pub fn put_head(
    out: &mut Vec<u8>,
    Message { sequence, kind, value }: Message,
) -> io::Result<Vec<Blob>> {
    let parts = if matches!(value, Value::Null) { Vec::new() } else { value.to_parts() };
    let (mut blobs, mut firsts) = (Vec::new(), FxHashMap::default());
    let outline = parts.iter().zip(0..).map(|(Part { kind, offset, blob }, index)| {
        let first = *firsts.entry(blob.identity()).or_insert(index);
        blobs.extend((first == index).then(|| blob.clone()));
        let follow = Contents::Follow(blob.len() as u64);
        (*kind, *offset, if first == index { follow } else { Contents::Repeat(first) })
    });
    put_frame(out, &Outline { sequence, kind, parts: outline.collect() })?;
    Ok(blobs)
}

pub fn put_small(out: &mut Vec<u8>, message: Message) -> io::Result<()> {
    for blob in put_head(out, message)? {
        out.extend_from_slice(&blob.contents().map_err(io::Error::other)?);
    }
    Ok(())
}

/// Makes the message that replaces one whose value cannot be moved. It fails only the value's own
/// run, and not even that if the value was just for a record, or for a call that its owner can run.
pub fn without_value(sequence: Sequence, mut kind: MessageKind, why: String) -> Message {
    match &mut kind {
        MessageKind::Finished { kept, .. } => *kept = Kept::Lost,
        MessageKind::Offload { call, .. } => call.arguments_error = Some(why),
        other => {
            if let Some((epoch, _)) = other.reader() {
                let failure = Failure::new(FailureKind::OutOfMemory, why);
                *other = MessageKind::Failed { epoch, failure };
            }
        }
    }
    Message { sequence, kind, value: Value::Null }
}

/// Reads a message. Large parts go straight into the tier in which their readers will find them.
pub async fn read<R: Destination>(
    stream: &mut (impl AsyncRead + Send + Unpin),
    destination_for: impl FnOnce(PlanId) -> Option<R>,
) -> io::Result<Message> {
    let Outline { sequence, kind, parts: outline } = read_frame(stream).await?;
    if outline.is_empty() {
        return Ok(Message { sequence, kind, value: Value::Null });
    }
    if outline.len() > 2 * VALUE_PARTS {
        return Err(io::Error::other("a value has too many parts"));
    }
    let destination = kind.reader().and_then(|(_, plan)| destination_for(plan));
    let mut no_room = None;
    let mut parts: Vec<Part> = Vec::with_capacity(outline.len());
    for (part_kind, offset, contents) in outline {
        let length = match contents {
            Contents::Follow(length) => length,
            Contents::Repeat(first) => {
                let first = parts.get(first as usize).ok_or(io::ErrorKind::InvalidData)?;
                parts.push(Part { kind: part_kind, offset, blob: first.blob.clone() });
                continue;
            }
        };
        let blob = if let Some(destination) = &destination {
            destination.receive(stream, length as usize).await?.unwrap_or_else(|why| {
                no_room = Some(why);
                Blob::from(Vec::new())
            })
        } else {
            let mut bytes = Vec::with_capacity((length as usize).min(INLINE_BYTES));
            if stream.take(length).read_to_end(&mut bytes).await? as u64 != length {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            Blob::from(bytes)
        };
        parts.push(Part { kind: part_kind, offset, blob });
    }
    Ok(
        match no_room
            .map_or_else(|| Value::from_parts(parts).map_err(|error| error.to_string()), Err)
        {
            Ok(value) => Message { sequence, kind, value },
            Err(why) => without_value(sequence, kind, why),
        },
    )
}
