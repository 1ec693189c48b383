//! Moves messages' large values between a stream and the store.

use std::io;

use levada_net::wire;
use levada_net::wire::{Room, put_head, without_value};
use levada_proto::Blob;
use levada_proto::limits::INLINE_BYTES;
use levada_proto::peer::Message;
use quinn::SendStream;
use tokio::io::AsyncRead;

use crate::catalog::CatalogView;
use crate::store;

/// Whether it should have a stream of its own, so as not to hold up other messages.
pub(super) fn is_bulky(message: &Message) -> bool {
    message.value.weight().total_bytes() > INLINE_BYTES as u64
}

/// Sends straight from the store, whose buffers stay leased until the peer has them.
pub(super) async fn write_bulky(mut stream: SendStream, message: Message) -> io::Result<()> {
    let (mut head, sequence, kind) = (Vec::new(), message.sequence, message.kind.clone());
    let mut opened = Vec::new();
    for blob in put_head(&mut head, message)? {
        match store::open(&blob).await {
            Ok(part) => opened.push(part),
            Err(why) => {
                (head, opened) = (Vec::new(), Vec::new());
                put_head(&mut head, without_value(sequence, kind, why))?;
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

pub(super) async fn read(
    stream: &mut (impl AsyncRead + Send + Unpin),
    catalog: &CatalogView,
) -> io::Result<Message> {
    wire::read(stream, |plan| Some(catalog.borrow().plans.get(&plan)?.version.buffers.clone()))
        .await
}

impl Room for store::Pool {
    async fn receive(
        &self,
        stream: &mut (impl AsyncRead + Send + Unpin),
        length: usize,
    ) -> io::Result<Result<Blob, String>> {
        Self::receive(self, stream, length).await
    }
}
