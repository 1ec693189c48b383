//! Calls over an instance's socket, and the buffers that they lend it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::{BufMut, Bytes};
use levada_dispatch::InstanceId;
use levada_engine::{Call, Outcome};
use levada_proto::limits::INLINE_BYTES;
use levada_proto::value::{Part, PartKind, ValueError};
use levada_proto::{Blob, Failure, FailureKind, Value};
use levada_store::{Buffer, Fill, Loan, Opened, UNCOUNTED_BYTES};
use levada_system::blocking_if_large;
use levada_workflow::Workflow;
use rustc_hash::FxHashMap;

use crate::call_context::CallContext;
use crate::native::message::{
    self, Abilities, BYTES_PART, Contents, FORMAT_PART, HEADER_BYTES, Message, PART_HEADER_BYTES,
    SentPart, broken,
};
use crate::native::ring::{self, CallRing, Heard, Order, Slot};
use crate::native::socket::{self, Socket};
use crate::output::CallOutput;

/// The largest buffer that an instance may ask for. It keeps the store's sums from overflowing.
const MAX_BUFFER_BYTES: u64 = 1 << 40;
/// Set in a size of `Alloc` if the instance will overwrite all those bytes.
const OVERWRITES: u64 = 1 << 63;

/// The state of calls to one instance. It must outlive the instance's processes, which may use its
/// buffers to the last.
pub(crate) struct Session {
    /// The writer for which the store keeps buffers. Each lane is one, as it has its own mappings.
    writer: u64,
    pub abilities: Abilities,
    /// Where the running call of a lane prints.
    pub output: Option<CallOutput>,
    workflow: Arc<Workflow>,
    pool: levada_store::BufferPool,
    mapped: FxHashMap<u32, Weak<Buffer>>,
    /// The value of `pool.freed()` when `mapped` was last checked for freed buffers.
    freed_seen: u64,
    /// The buffers of the running call, and those of which the function has kept a view.
    lent: FxHashMap<u32, Loan>,
    /// The buffers that the running call may return.
    granted: FxHashMap<u32, Loan>,
    pub ring: Option<Arc<CallRing>>,
    /// Whether the latest answer came in its slot.
    pub was_in_slot: bool,
    pub took: Option<Duration>,
    /// The running call's slot, if it was posted in one.
    posted: Option<Slot>,
    /// Whether the function may have begun a call that came by the socket.
    delivered: bool,
}

impl Session {
    pub fn new(
        instance: InstanceId,
        workflow: Arc<Workflow>,
        pool: levada_store::BufferPool,
    ) -> Self {
        Self {
            writer: instance.0,
            abilities: Abilities::default(),
            output: None,
            workflow,
            pool,
            mapped: FxHashMap::default(),
            freed_seen: 0,
            lent: FxHashMap::default(),
            granted: FxHashMap::default(),
            ring: None,
            was_in_slot: false,
            took: None,
            posted: None,
            delivered: false,
        }
    }

    /// Returns the session of the same instance's lane with that number, from 1.
    pub fn for_lane(&self, number: u64) -> Self {
        let fresh = Self::new(
            InstanceId(self.writer | number << 48),
            self.workflow.clone(),
            self.pool.clone(),
        );
        Self { abilities: self.abilities, ..fresh }
    }

    /// Has the instance load its handler.
    pub async fn open(
        &mut self,
        socket: &mut Socket,
        mut init: serde_json::Value,
        files: Vec<OwnedFd>,
    ) -> io::Result<Result<(), Box<Failure>>> {
        (init["protocol"], init["inline_bytes"]) = (socket::VERSION.into(), INLINE_BYTES.into());
        let lent: Vec<_> = files.iter().map(AsFd::as_fd).collect();
        socket.send_with(socket::INIT, init.to_string().as_bytes(), &lent).await?;
        drop(files);
        match socket.receive().await? {
            Message::Ready(abilities) => {
                self.abilities = abilities;
                Ok(Ok(()))
            }
            Message::Raise { failure, .. } => Ok(Err(failure)),
            _ => Err(broken("it spoke before it was ready")),
        }
    }

    /// Runs a call, as `Connection::call` describes.
    pub async fn call(
        &mut self,
        socket: &mut Socket,
        call: &Call,
        posted: Option<Slot>,
    ) -> io::Result<Option<Outcome>> {
        (self.posted, self.was_in_slot, self.took) = (posted, false, None);
        let mut slot = posted;
        if posted.is_none() {
            match Box::pin(self.send_call(socket, call)).await? {
                Ok(announced) => (slot, self.delivered) = (announced, true),
                Err(failure) => return Ok(Some(Err(failure))),
            }
        }
        let (held, outcome) = loop {
            let heard = match self.ring.as_ref().zip(slot) {
                Some((ring, slot)) => ring.listen(slot, socket).await?,
                None => Heard::OnSocket,
            };
            self.was_in_slot = matches!(heard, Heard::Answer(..));
            let message = match heard {
                Heard::Answer(message, took) => {
                    self.took = took;
                    message
                }
                Heard::Skipped => return Ok(None),
                Heard::OnSocket => socket.receive().await?,
            };
            match message {
                Message::Alloc(sizes) if !self.was_in_slot => {
                    Box::pin(self.grant(socket, sizes)).await?
                }
                Message::Return { held, result: Ok(parts) } => {
                    break (held, self.assemble(parts).await?);
                }
                Message::Return { held, result: Err(error) } => break (held, Err(refused(error))),
                Message::Raise { held, failure } => break (held, Err(failure)),
                Message::Print(text) if let Some(output) = &mut self.output => output.write(&text),
                Message::Alloc(_) | Message::Ready(_) | Message::Print(_) => {
                    return Err(broken("it spoke out of turn"));
                }
            }
        };
        if !(self.lent.is_empty() && self.granted.is_empty()) {
            self.lent.extend(self.granted.drain());
            self.lent.retain(|id, _| held.binary_search(id).is_ok());
        }
        (self.posted, self.delivered) = (None, false);
        Ok(Some(outcome))
    }

    /// Whether the function may have begun the latest call.
    pub fn was_delivered(&self) -> bool {
        let mut posted = self.ring.iter().zip(self.posted);
        self.delivered || posted.any(|(ring, slot)| ring.was_taken(slot))
    }

    pub fn may_have_freed(&self) -> bool {
        !self.mapped.is_empty() && self.freed_seen != self.pool.freed()
    }

    /// Sends a call by the socket. Returns the slot in which the answer may come.
    async fn send_call(
        &mut self,
        socket: &mut Socket,
        call: &Call,
    ) -> io::Result<Result<Option<Slot>, Box<Failure>>> {
        let (mut context, arguments) = (Vec::new(), call.arguments.clone());
        CallContext::new(&self.workflow, call).put_json(&mut context);
        let (cost, has_formats) = (arguments.weight().text_bytes, self.abilities.formats);
        let parts = blocking_if_large(cost, move || wire_parts(&arguments, has_formats)).await;
        let mut opened = Vec::with_capacity(parts.len());
        for part in &parts {
            match self.pool.lend(&part.blob).await {
                Ok(part) => opened.push(part),
                Err(why) => {
                    return Ok(Err(Failure::new(
                        FailureKind::Crashed,
                        format!("cannot read its arguments: {why}"),
                    )));
                }
            }
        }
        let inline =
            opened.iter().map(|part| if let Opened::Bytes(bytes) = part { bytes.len() } else { 0 });
        let inline_bytes: usize = inline.sum();
        let length = 8 + context.len() + parts.len() * PART_HEADER_BYTES + inline_bytes;
        if length > socket::MAX_FRAME_BYTES {
            let message = "the arguments hold more than 2 GiB that is not in shared memory";
            return Ok(Err(Failure::new(FailureKind::OutOfMemory, message)));
        }
        let slot = self.ring.as_ref().map(|ring| ring.post(Order::OnSocket, call, &[]));
        self.forget_freed(socket).await?;
        for part in &opened {
            if let Opened::Buffer(loan, _) = part {
                // If the instance dies of what it is sent, so would the next, so the call is
                // blamed.
                self.delivered |= self.map(socket, loan.buffer(), false).await?;
            }
        }

        let mut out = Vec::with_capacity(length.min(INLINE_BYTES) + 8);
        socket::put_header(&mut out, socket::CALL, length);
        out.put_u32_le(context.len() as u32);
        out.extend_from_slice(&context);
        out.put_u32_le(parts.len() as u32);
        for (part, opened) in parts.iter().zip(opened) {
            let (buffer, inline) = match opened {
                Opened::Bytes(bytes) => (0, bytes),
                Opened::Buffer(loan, _) => {
                    let id = loan.buffer().id;
                    self.lent.insert(id, loan);
                    (id, Bytes::new())
                }
            };
            put_part_header(&mut out, part, buffer);
            if out.len() + inline.len() > INLINE_BYTES {
                socket.write(&out).await?;
                self.delivered = true;
                socket.write(&inline).await?;
                out.clear();
            } else {
                out.extend_from_slice(&inline);
            }
        }
        socket.write(&out).await.map(|()| Ok(slot))
    }

    /// Has the instance map a buffer. Returns false if it was mapped already.
    async fn map(
        &mut self,
        socket: &mut Socket,
        buffer: &Arc<Buffer>,
        writable: bool,
    ) -> io::Result<bool> {
        if self.mapped.insert(buffer.id, Arc::downgrade(buffer)).is_some() {
            return Ok(false);
        }
        let mut body = Vec::new();
        body.put_u32_le(buffer.id);
        body.put_u64_le(buffer.capacity as u64);
        body.put_u8(writable.into());
        socket
            .send_with(socket::MAP, &body, &[buffer.descriptor(writable)?.as_fd()])
            .await
            .map(|()| true)
    }

    /// Tells the instance to unmap the buffers that have been freed.
    async fn forget_freed(&mut self, socket: &mut Socket) -> io::Result<()> {
        let freed = self.pool.freed();
        if std::mem::replace(&mut self.freed_seen, freed) == freed {
            return Ok(());
        }
        let gone = self.mapped.extract_if(|_, buffer| buffer.strong_count() == 0);
        let ids: Vec<u8> = gone.flat_map(|(id, _)| id.to_le_bytes()).collect();
        if ids.is_empty() { Ok(()) } else { socket.send(socket::FORGET, &ids).await }
    }

    /// Answers `Alloc` with a writable buffer for each size, or with id 0 where there is no room.
    async fn grant(&mut self, socket: &mut Socket, sizes: Vec<u64>) -> io::Result<()> {
        let mut ids = Vec::new();
        for size in sizes {
            // A refusal waits for nothing, so a long list would keep the thread to itself.
            tokio::task::coop::consume_budget().await;
            let fill = if size & OVERWRITES == 0 { Fill::Zeros } else { Fill::Any };
            let size = size & !OVERWRITES;
            let loan = match size {
                ..=MAX_BUFFER_BYTES => self.pool.grant(self.writer, size as usize, fill).await,
                _ => None,
            };
            let buffer = loan.as_ref().map(|loan| loan.buffer().clone());
            ids.put_u32_le(buffer.as_ref().map_or(0, |buffer| buffer.id));
            if let Some((buffer, loan)) = buffer.zip(loan) {
                self.granted.insert(buffer.id, loan);
                self.map(socket, &buffer, true).await?;
            }
        }
        socket.send(socket::GRANTED, &ids).await
    }

    async fn assemble(&self, sent: Vec<SentPart>) -> io::Result<Outcome> {
        let (mut parts, has_several) = (Vec::with_capacity(sent.len()), sent.len() > 1);
        for SentPart { kind, offset, contents } in sent {
            let blob = match contents {
                // A small part must not keep the others' bytes on the heap.
                Contents::Inline(bytes) if has_several && bytes.len() <= INLINE_BYTES => {
                    bytes.to_vec().into()
                }
                Contents::Inline(bytes) => Blob::Heap(bytes),
                Contents::Buffer { id, length } => self.written(id, length)?,
            };
            // A large part is on the heap only if no buffer could be granted.
            let blob = match blob {
                Blob::Heap(bytes) if bytes.len() > UNCOUNTED_BYTES => {
                    match Box::pin(self.pool.adopt(bytes)).await {
                        Ok(blob) => blob,
                        Err(why) => return Ok(Err(Failure::new(FailureKind::OutOfMemory, why))),
                    }
                }
                other => other,
            };
            parts.push(Part { kind, offset, blob });
        }
        Ok(message::value(parts)?.map_err(refused))
    }

    fn written(&self, buffer: u32, length: usize) -> io::Result<Blob> {
        let blob = self.granted.get(&buffer).and_then(|loan| self.pool.written(loan, length));
        blob.ok_or_else(message::not_its_memory)
    }
}

/// Replaces `out` with the call's frame. Returns false if the call needs a buffer, or does not fit
/// a slot.
pub(crate) fn small_frame(
    workflow: &Workflow,
    call: &Call,
    has_formats: bool,
    out: &mut Vec<u8>,
) -> bool {
    let weight = call.arguments.weight();
    if weight.stored || weight.total_bytes() > ring::FRAME_BYTES as u64 {
        return false;
    }
    const CONTEXT: usize = HEADER_BYTES + 4;
    out.clear();
    out.resize(CONTEXT, socket::CALL);
    CallContext::new(workflow, call).put_json(out);
    let (context_bytes, parts) = (out.len() - CONTEXT, wire_parts(&call.arguments, has_formats));
    out.put_u32_le(parts.len() as u32);
    for part in &parts {
        let Blob::Heap(bytes) = &part.blob else { return false };
        put_part_header(out, part, 0);
        out.extend_from_slice(bytes);
    }
    let length = out.len() - HEADER_BYTES;
    (&mut out[..]).put_u32_le(length as u32);
    (&mut out[HEADER_BYTES..]).put_u32_le(context_bytes as u32);
    out.len() <= ring::FRAME_BYTES
}

/// A part as an instance gets it.
struct WirePart {
    holes: i32,
    offset: u32,
    blob: Blob,
}

/// Splits a value into parts. An instance that knows no formats gets their bytes alone.
fn wire_parts(value: &Value, has_formats: bool) -> Vec<WirePart> {
    let mut offset_of_bytes = None;
    let convert = |part: Part| match part.format() {
        Some(json) if has_formats => {
            Some(WirePart { holes: FORMAT_PART, offset: part.offset, blob: json.to_vec().into() })
        }
        Some(_) => {
            offset_of_bytes = Some(part.offset);
            None
        }
        None => {
            let holes =
                if let PartKind::Json { holes } = part.kind { holes as i32 } else { BYTES_PART };
            Some(WirePart {
                holes,
                offset: offset_of_bytes.take().unwrap_or(part.offset),
                blob: part.blob,
            })
        }
    };
    value.to_parts().into_iter().filter_map(convert).collect()
}

fn put_part_header(out: &mut Vec<u8>, WirePart { holes, offset, blob }: &WirePart, buffer: u32) {
    out.put_i32_le(*holes);
    out.put_u32_le(*offset);
    out.put_u32_le(buffer);
    out.put_u64_le(blob.len() as u64);
}

fn refused(result: ValueError) -> Box<Failure> {
    Failure::new(FailureKind::Exception, result.to_string())
}
