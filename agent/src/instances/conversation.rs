//! Calls over an instance's socket, and the buffers that they lend it.

use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::{Buf, BufMut, Bytes};
use levada_engine::{Call, Outcome};
use levada_proto::limits::{INLINE_BYTES, VALUE_PARTS};
use levada_proto::value::{Part, PartKind};
use levada_proto::{Blob, Failure, FailureKind, Value};
use levada_workflow::Workflow;
use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::InstanceId;
use super::wire::{self, Socket, broken};
use crate::store::{self, Buffer, Loan, Opened};
use levada_proto::aside_if_large;

const PART_HEADER_BYTES: usize = 20;
const MAX_RAISE_BYTES: usize = 1 << 20;

/// Must outlive the instance's processes, which may use its buffers to the last.
pub(super) struct Conversation {
    instance: InstanceId,
    workflow: Arc<Workflow>,
    pool: store::Pool,
    mapped: FxHashMap<u32, Weak<Buffer>>,
    /// `pool.freed()` when `mapped` was last looked through.
    freed_seen: u64,
    /// Those of the running call, and those of which the function has kept a view.
    lent: FxHashMap<u32, Loan>,
    /// The buffers that the running call may return.
    granted: FxHashMap<u32, Loan>,
    /// Whether the function may have begun the latest call.
    pub delivered: bool,
}

impl Conversation {
    pub fn new(instance: InstanceId, workflow: Arc<Workflow>, pool: store::Pool) -> Self {
        Self {
            instance,
            workflow,
            pool,
            mapped: FxHashMap::default(),
            freed_seen: 0,
            lent: FxHashMap::default(),
            granted: FxHashMap::default(),
            delivered: false,
        }
    }

    /// Has the instance load its handler.
    pub async fn open(
        socket: &mut Socket,
        handler: &str,
        node: &str,
        lifeline: OwnedFd,
    ) -> io::Result<Result<(), Box<Failure>>> {
        let init = serde_json::json!({
            "protocol": wire::VERSION,
            "handler": handler,
            "node": node,
            "inline_bytes": INLINE_BYTES,
        });
        socket.send_with(wire::INIT, init.to_string().as_bytes(), lifeline.as_fd()).await?;
        match socket.receive().await? {
            (wire::READY, _) => Ok(Ok(())),
            (wire::RAISE, mut body) => held_list(&mut body).and_then(|_| raised(&body)).map(Err),
            _ => Err(broken("it spoke before it was ready")),
        }
    }

    /// An error is the end of the instance.
    pub async fn call(&mut self, socket: &mut Socket, call: &Call) -> io::Result<Outcome> {
        if let Err(failure) = self.send_call(socket, call).await? {
            return Ok(Err(failure));
        }
        self.delivered = true;
        let (kind, mut body) = loop {
            match socket.receive().await? {
                (wire::ALLOC, sizes) => self.grant(socket, sizes).await?,
                answer => break answer,
            }
        };
        let held = held_list(&mut body)?;
        let outcome = match kind {
            wire::RETURN => self.assemble(self.returned_parts(body, &held)?).await,
            wire::RAISE => Err(raised(&body)?),
            _ => return Err(broken("it sent a message of an unknown kind")),
        };
        self.lent.extend(self.granted.drain());
        self.lent.retain(|id, _| held.binary_search(id).is_ok());
        self.delivered = false;
        Ok(outcome)
    }

    async fn send_call(
        &mut self,
        socket: &mut Socket,
        call: &Call,
    ) -> io::Result<Result<(), Box<Failure>>> {
        let (context, arguments) = (self.context(call)?, call.arguments.clone());
        let parts =
            aside_if_large(arguments.weight().text_bytes, move || arguments.to_parts()).await;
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
        if length > wire::MAX_FRAME_BYTES {
            let message = "the arguments hold more than 2 GiB that is not in shared memory";
            return Ok(Err(Failure::new(FailureKind::OutOfMemory, message)));
        }
        self.forget_freed(socket).await?;
        for part in &opened {
            if let Opened::Buffer(loan, _) = part {
                // If it dies of what it is sent, so would the next instance.
                self.delivered |= self.map(socket, loan.buffer(), false).await?;
            }
        }

        let mut out = Vec::with_capacity(length.min(INLINE_BYTES) + 8);
        wire::put_header(&mut out, wire::CALL, length);
        out.put_u32_le(context.len() as u32);
        out.extend_from_slice(&context);
        out.put_u32_le(parts.len() as u32);
        for (Part { kind, offset, blob }, opened) in parts.iter().zip(opened) {
            let (buffer, inline) = match opened {
                Opened::Bytes(bytes) => (0, bytes),
                Opened::Buffer(loan, _) => {
                    let id = loan.buffer().id;
                    self.lent.insert(id, loan);
                    (id, Bytes::new())
                }
            };
            out.put_i32_le(if let PartKind::Json { holes } = kind { *holes as i32 } else { -1 });
            out.put_u32_le(*offset);
            out.put_u32_le(buffer);
            out.put_u64_le(blob.len() as u64);
            if out.len() + inline.len() > INLINE_BYTES {
                socket.write(&out).await?;
                self.delivered = true;
                socket.write(&inline).await?;
                out.clear();
            } else {
                out.extend_from_slice(&inline);
            }
        }
        socket.write(&out).await.map(Ok)
    }

    /// Ids and the labels of calls are plain ASCII, so they need no escapes.
    fn context(
        &self,
        Call { run, round, place, attempt, timeout, .. }: &Call,
    ) -> io::Result<Vec<u8>> {
        let step = &self.workflow.graph.op(place.op).label;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let deadline = now.saturating_add(*timeout);
        let (seconds, micros) = (deadline.as_secs(), deadline.subsec_micros());
        let mut json = Vec::with_capacity(192);
        write!(json, r#"{{"run_id":"{run}","step":"{step}","attempt":{attempt},"#)?;
        write!(json, r#""deadline":{seconds}.{micros:06},"call_id":"{run}.{step}"#)?;
        place.scope.iter().try_for_each(|item| write!(json, ".{item}"))?;
        if *round > 0 {
            write!(json, "~{round}")?;
        }
        json.extend_from_slice(b"\"}");
        Ok(json)
    }

    /// False if it was mapped already.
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
            .send_with(wire::MAP, &body, buffer.descriptor(writable)?.as_fd())
            .await
            .map(|()| true)
    }

    async fn forget_freed(&mut self, socket: &mut Socket) -> io::Result<()> {
        let freed = self.pool.freed();
        if std::mem::replace(&mut self.freed_seen, freed) == freed {
            return Ok(());
        }
        let gone = self.mapped.extract_if(|_, buffer| buffer.strong_count() == 0);
        let ids: Vec<u8> = gone.flat_map(|(id, _)| id.to_le_bytes()).collect();
        if ids.is_empty() { Ok(()) } else { socket.send(wire::FORGET, &ids).await }
    }

    async fn grant(&mut self, socket: &mut Socket, mut sizes: Bytes) -> io::Result<()> {
        if sizes.len() / 8 > VALUE_PARTS {
            return Err(broken("it asked for too many buffers"));
        }
        let mut ids = Vec::new();
        while sizes.has_remaining() {
            let length = sizes.try_get_u64_le().map_err(cut_short)? as usize;
            let loan = self.pool.grant(self.instance.0, length).await;
            let buffer = loan.as_ref().map(|loan| loan.buffer().clone());
            ids.put_u32_le(buffer.as_ref().map_or(0, |buffer| buffer.id));
            if let Some((buffer, loan)) = buffer.zip(loan) {
                self.granted.insert(buffer.id, loan);
                self.map(socket, &buffer, true).await?;
            }
        }
        socket.send(wire::GRANTED, &ids).await
    }

    /// Large parts come inline only if no buffer could be granted. The remote store may take them.
    async fn assemble(&self, mut parts: Vec<Part>) -> Outcome {
        for Part { blob, .. } in &mut parts {
            if let Blob::Heap(bytes) = blob
                && bytes.len() > INLINE_BYTES
            {
                let adopted = self.pool.adopt(std::mem::take(bytes)).await;
                *blob = adopted.map_err(|why| Failure::new(FailureKind::OutOfMemory, why))?;
            }
        }
        Value::from_parts(parts)
            .map_err(|error| Failure::new(FailureKind::Exception, error.to_string()))
    }

    fn returned_parts(&self, mut body: Bytes, held: &[u32]) -> io::Result<Vec<Part>> {
        let count = body.try_get_u32_le().map_err(cut_short)?;
        let part = |_| {
            let mut header = take(&mut body, PART_HEADER_BYTES)?;
            let (holes, offset) = (header.get_i32_le(), header.get_u32_le());
            let (buffer, length) = (header.get_u32_le(), header.get_u64_le() as usize);
            let kind =
                u32::try_from(holes).map_or(PartKind::Bytes, |holes| PartKind::Json { holes });
            let blob = if buffer == 0 {
                Blob::Heap(take(&mut body, length)?)
            } else {
                let lease =
                    self.granted.get(&buffer).filter(|_| held.binary_search(&buffer).is_err());
                let blob = lease.and_then(|loan| self.pool.written(loan, length));
                blob.ok_or_else(|| broken("it returned memory that was not its to give"))?
            };
            Ok(Part { kind, offset, blob })
        };
        (0..count).map(part).collect()
    }
}

/// Sorted.
fn held_list(body: &mut Bytes) -> io::Result<Vec<u32>> {
    let count = body.try_get_u32_le().map_err(cut_short)?;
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
    }
    if json.len() > MAX_RAISE_BYTES {
        return Err(broken("it described an exception in more than 1 MiB"));
    }
    let Raise { types, message, trace } = serde_json::from_slice(json)?;
    Ok(Box::new(Failure { types, trace, ..*Failure::new(FailureKind::Exception, message) }))
}

fn take(body: &mut Bytes, length: usize) -> io::Result<Bytes> {
    if length > body.len() { Err(cut_short(())) } else { Ok(body.split_to(length)) }
}

fn cut_short<E>(_: E) -> io::Error {
    broken("it sent a message that was cut short")
}
