//! A message on a QUIC stream: a frame with its news and the outline of its value, and then the
//! value's bytes.

use std::io;

use levada_proto::limits::{INLINE_BYTES, VALUE_PARTS};
use levada_proto::link::{put_frame, read_frame};
use levada_proto::peer::{Message, News, Stamp};
use levada_proto::value::{Part, PartKind};
use levada_proto::{Blob, Failure, FailureKind, Value};
use quinn::SendStream;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::catalog::CatalogView;
use crate::store;

#[derive(Serialize, Deserialize)]
struct Head {
    stamp: Stamp,
    news: News,
    /// Each part's kind, offset and contents. None stands for null.
    parts: Vec<(PartKind, u32, Contents)>,
}

#[derive(Serialize, Deserialize)]
enum Contents {
    /// This many bytes, in their turn after the head.
    Follow(u64),
    /// Those of an earlier part.
    Repeat(u32),
}

/// Whether it should have a stream of its own, so as not to hold up other messages.
pub(super) fn is_bulky(message: &Message) -> bool {
    message.value.weight().total_bytes() > INLINE_BYTES as u64
}

/// Appends the head, and returns the bytes that must follow it.
fn put_head(out: &mut Vec<u8>, Message { stamp, news, value }: Message) -> io::Result<Vec<Blob>> {
    let parts = if matches!(value, Value::Null) { Vec::new() } else { value.to_parts() };
    let (mut blobs, mut firsts) = (Vec::new(), FxHashMap::default());
    let outline = parts.iter().zip(0..).map(|(Part { kind, offset, blob }, index)| {
        let first = *firsts.entry(blob.identity()).or_insert(index);
        blobs.extend((first == index).then(|| blob.clone()));
        let follow = Contents::Follow(blob.len() as u64);
        (*kind, *offset, if first == index { follow } else { Contents::Repeat(first) })
    });
    put_frame(out, &Head { stamp, news, parts: outline.collect() })?;
    Ok(blobs)
}

pub(super) fn put_small(out: &mut Vec<u8>, message: Message) -> io::Result<()> {
    for blob in put_head(out, message)? {
        out.extend_from_slice(&blob.contents().map_err(io::Error::other)?);
    }
    Ok(())
}

/// Sends straight from the store, whose buffers stay leased until the peer has them.
pub(super) async fn write_bulky(mut stream: SendStream, message: Message) -> io::Result<()> {
    let (mut head, stamp, news) = (Vec::new(), message.stamp, message.news.clone());
    let mut opened = Vec::new();
    for blob in put_head(&mut head, message)? {
        match store::open(&blob).await {
            Ok(part) => opened.push(part),
            Err(why) => {
                (head, opened) = (Vec::new(), Vec::new());
                put_head(&mut head, without_value(stamp, news, why))?;
                break;
            }
        }
    }
    stream.set_priority(-1)?;
    stream.write_chunk(head.into()).await?;
    for part in opened {
        part.send(&mut stream).await?;
    }
    Ok(stream.finish()?)
}

/// For news whose value cannot be moved. Only its own run need fail.
fn without_value(stamp: Stamp, news: News, why: String) -> Message {
    let failed =
        |(epoch, _)| News::Failed { epoch, failure: Failure::new(FailureKind::OutOfMemory, why) };
    Message { stamp, news: news.reader().map(failed).unwrap_or(news), value: Value::Null }
}

/// Large parts are read straight into the tier in which their readers will find them.
pub(crate) async fn read(
    stream: &mut (impl AsyncRead + Unpin),
    catalog: &CatalogView,
) -> io::Result<Message> {
    let Head { stamp, news, parts: outline } = read_frame(stream).await?;
    if outline.is_empty() {
        return Ok(Message { stamp, news, value: Value::Null });
    }
    if outline.len() > 2 * VALUE_PARTS {
        return Err(io::Error::other("a value has too many parts"));
    }
    let version_of = |(_, plan)| catalog.borrow().plans.get(&plan).map(|plan| plan.version.clone());
    let version = news.reader().and_then(version_of);
    let mut no_room = None;
    let mut parts: Vec<Part> = Vec::with_capacity(outline.len());
    for (kind, offset, contents) in outline {
        let length = match contents {
            Contents::Follow(length) => length,
            Contents::Repeat(first) => {
                let first = parts.get(first as usize).ok_or(io::ErrorKind::InvalidData)?;
                parts.push(Part { kind, offset, blob: first.blob.clone() });
                continue;
            }
        };
        let blob = if let Some(version) = version.as_ref().filter(|_| length > INLINE_BYTES as u64)
        {
            version.buffers.receive(stream, length as usize).await?.unwrap_or_else(|why| {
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
        parts.push(Part { kind, offset, blob });
    }
    Ok(
        match no_room
            .map_or_else(|| Value::from_parts(parts).map_err(|error| error.to_string()), Err)
        {
            Ok(value) => Message { stamp, news, value },
            Err(why) => without_value(stamp, news, why),
        },
    )
}
