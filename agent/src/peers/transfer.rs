//! Moves messages' large values between a stream and the store.

use std::io;

use levada_net::wire::{self, Destination, put_head, without_value};
use levada_proto::Blob;
use levada_proto::limits::INLINE_BYTES;
use levada_proto::peer::Message;
use levada_store::BufferPool;
use levada_system::blocking_if_large;
use quinn::SendStream;
use tokio::io::AsyncRead;

use crate::version::ServingView;

/// True if the message should have a stream of its own, so as not to hold up other messages.
pub(super) fn is_bulky(message: &Message) -> bool {
    message.value.weight().total_bytes() > INLINE_BYTES as u64
}

/// Sends a message whose value comes from the store a chunk at a time.
pub(super) async fn write_bulky(mut stream: SendStream, message: Message) -> io::Result<()> {
    let (sequence, kind) = (message.sequence, message.kind.clone());
    let encode = |message| {
        let mut head = Vec::new();
        put_head(&mut head, message).map(|blobs| (head, blobs))
    };
    let text_bytes = message.value.weight().text_bytes;
    let (mut head, blobs) = blocking_if_large(text_bytes, move || encode(message)).await?;
    let mut opened = Vec::new();
    for blob in blobs {
        match levada_store::open(&blob).await {
            Ok(part) => opened.push(part),
            Err(why) => {
                (head, opened) = (encode(without_value(sequence, kind, why))?.0, Vec::new());
                break;
            }
        }
    }
    stream.set_priority(-1)?;
    stream.write_chunk(head.into()).await?;
    for part in opened {
        let mut offset = 0;
        while let Some(chunk) = part.read_chunk(offset).await? {
            offset += chunk.len();
            stream.write_chunk(chunk).await?;
        }
    }
    Ok(stream.finish()?)
}

/// Reads a message, whose large parts go straight into the buffers of its plan's version.
pub(super) async fn read(
    stream: &mut (impl AsyncRead + Send + Unpin),
    serving: &ServingView,
) -> io::Result<Message> {
    let buffers_of = |plan| {
        Some(Buffers(serving.borrow().catalog.plans.get(&plan)?.version.loaded.buffers.clone()))
    };
    wire::read(stream, buffers_of).await
}

struct Buffers(BufferPool);

impl Destination for Buffers {
    async fn receive(
        &self,
        stream: &mut (impl AsyncRead + Send + Unpin),
        length: usize,
    ) -> io::Result<Result<Blob, String>> {
        self.0.receive(stream, length).await
    }
}
