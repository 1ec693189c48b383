//! A run's input: its checks before the run is accepted, and what is kept of it afterwards.

use std::io::{self, ErrorKind};

use bytes::Bytes;
use levada_journal::Slot;
use levada_proto::{Blob, Durability, Value};
use levada_system::{blocking, blocking_if_large};
use levada_workflow::{Queue, TimeSlice, Workflow};

use crate::home::Home;
use crate::host::Host;
use crate::payload;
use crate::record::Status;
use crate::refusal::Refusal;
use crate::run::{Run, State};

/// The largest input that a run keeps after a success. A larger one would cost a short run further
/// syncs.
pub const KEPT_INPUT_BYTES: u64 = 128 << 10;
/// The largest input that any other run keeps, if it is not durable.
const FAILED_INPUT_BYTES: u64 = 16 << 20;

/// Checks a new run's input against `input_schema`, and returns the run's queue if it has one.
pub async fn check_input(workflow: &Workflow, input: &Value) -> Result<Option<Queue>, Refusal> {
    if let Some(schema) = workflow.input_schema.clone() {
        let (cost, input) = (schema.cost(input), input.clone());
        blocking_if_large(cost, move || schema.check(&input)).await.map_err(Refusal::BadInput)?;
    }
    queue_of(workflow, input).await
}

pub(crate) async fn queue_of(workflow: &Workflow, input: &Value) -> Result<Option<Queue>, Refusal> {
    let Some(concurrency) = &workflow.concurrency else { return Ok(None) };
    let queue = match TimeSlice::try_short(|slice| concurrency.queue(&workflow.name, input, slice))
    {
        Some(queue) => queue,
        None => {
            let (concurrency, name) = (concurrency.clone(), workflow.name.clone());
            let input = input.clone();
            blocking(move || concurrency.queue(&name, &input, &TimeSlice::unlimited())).await
        }
    };
    queue.map(Some).map_err(Refusal::BadInput)
}

pub(crate) fn is_kept_after_success(input: &Value) -> bool {
    input.weight().total_bytes() <= KEPT_INPUT_BYTES
}

/// Copies the input of a run that is not durable, as the bytes of a slot, unless it is too large.
pub(crate) async fn copy_for_memory(input: Value, status: Status) -> Option<Bytes> {
    let weight = input.weight();
    let limit = if status == Status::Succeeded { KEPT_INPUT_BYTES } else { FAILED_INPUT_BYTES };
    if weight.total_bytes() > limit {
        return None;
    }
    blocking_if_large(weight.reading_cost(), move || {
        let pieces = payload::encode(&input);
        let mut bytes = Vec::with_capacity(pieces.iter().map(Blob::len).sum());
        for piece in pieces {
            bytes.extend_from_slice(&piece.contents().ok()?);
        }
        Some(bytes.into())
    })
    .await
}

impl<H: Host> Home<H> {
    /// Returns a run's input, or None if that was not kept. It fails with `NotConnected` while the
    /// database is away.
    pub async fn input_of(&self, run: &Run) -> io::Result<Option<Value>> {
        if let Some(input) = run.live().and_then(|live| live.input.lock().clone()) {
            return Ok(Some(input));
        }
        let _permit = self.load_permits.acquire().await;
        let bytes = if run.head.durability == Durability::None {
            self.find(run.id).and_then(|now| match now.state {
                State::InMemory { input, .. } => input,
                _ => None,
            })
        } else {
            let check_unmoved = self.watch_for_move();
            let bytes = self.read_for_client(run.id, Slot::Input).await?;
            if bytes.is_none() {
                check_unmoved().map_err(|why| io::Error::new(ErrorKind::NotConnected, why))?;
            }
            bytes
        };
        let Some(bytes) = bytes else { return Ok(None) };
        payload::read_value(bytes, |piece| async { Blob::Heap(piece) }).await.map(Some)
    }
}
