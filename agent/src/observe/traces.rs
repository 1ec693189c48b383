//! OpenTelemetry traces. Each span is made whole when it ends, by the node where that happens.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::time::{Duration, UNIX_EPOCH};

use axum::http::HeaderMap;
use levada_home::{End, Head};
use levada_proto::{RunId, Span};
use levada_steplog::{Micros, Outcome, Step};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanContext, SpanKind, Status, TraceContextExt, TraceFlags, TraceId};
use opentelemetry::{Array, InstrumentationScope, KeyValue, Value};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{
    BatchSpanProcessor, IdGenerator, RandomIdGenerator, SpanData, SpanProcessor,
};

use super::otlp::{self, Sampling, TraceSettings};

const HEADER: &str = "traceparent";
const LAST_BATCH: Duration = Duration::from_secs(3);

pub(crate) struct Traces {
    batches: Option<BatchSpanProcessor>,
    sampling: Sampling,
}

/// What differs between the span of a run and that of a step.
struct Ended {
    name: String,
    kind: SpanKind,
    times: Range<Micros>,
    attributes: Vec<KeyValue>,
    outcome: Outcome,
}

impl Traces {
    pub fn start(settings: &TraceSettings, node: &str) -> io::Result<Self> {
        Ok(Self { batches: otlp::exporter(settings, node)?, sampling: otlp::sampling(settings) })
    }

    /// Returns the parent span of a new run, or None if the run is not to be traced.
    pub fn begin(&self, headers: Option<&HeaderMap>) -> Option<Span> {
        self.batches.as_ref()?;
        let header = headers.and_then(|headers| headers.get(HEADER)?.to_str().ok());
        let carrier: HashMap<_, _> =
            header.map(|text| (HEADER.to_owned(), text.to_owned())).into_iter().collect();
        let caller = TraceContextPropagator::new().extract(&carrier).span().span_context().clone();
        let parent = match caller.is_valid() {
            true => Span {
                trace: caller.trace_id().to_bytes(),
                id: u64::from_be_bytes(caller.span_id().to_bytes()),
            },
            false => Span { trace: RandomIdGenerator::default().new_trace_id().to_bytes(), id: 0 },
        };
        if caller.is_valid() && self.sampling.follows_caller {
            return caller.is_sampled().then_some(parent);
        }
        let chance = f64::from(u128::from_be_bytes(parent.trace) as u32) / 2f64.powi(32);
        (chance < self.sampling.share).then_some(parent)
    }

    pub fn run(&self, id: RunId, head: &Head, end: &End) {
        let Some((above, own)) = head.trace.zip(head.span(id)) else { return };
        let ended = Ended {
            name: head.workflow.to_string(),
            kind: if head.parent.is_some() { SpanKind::Internal } else { SpanKind::Server },
            times: head.driven_at..end.ended.at,
            attributes: vec![KeyValue::new("levada.version", head.version.clone())],
            outcome: end.failure.as_deref().map_or(Outcome::Succeeded, super::outcome::failed),
        };
        self.send(above, own, id, &head.workflow, ended);
    }

    pub fn step(&self, above: Span, run: RunId, workflow: &str, step: &Step) {
        let list =
            |all: &[u32]| Value::Array(Array::I64(all.iter().map(|n| (*n).into()).collect()));
        let seconds = |micros: Micros| micros as f64 / 1e6;
        let mut attributes = vec![
            KeyValue::new("levada.attempt", i64::from(step.source.attempt)),
            KeyValue::new("levada.redrive", i64::from(step.redrive)),
            KeyValue::new("levada.items", list(&step.source.items)),
            KeyValue::new("levada.turns", list(&step.source.iterations)),
            KeyValue::new("levada.queue_seconds", seconds(step.queue)),
            KeyValue::new("levada.cold_start_seconds", seconds(step.cold_start)),
            KeyValue::new("levada.input_bytes", step.input_bytes as i64),
            KeyValue::new("levada.output_bytes", step.output_bytes as i64),
        ];
        attributes
            .extend(step.peak_bytes.map(|peak| KeyValue::new("levada.peak_bytes", peak as i64)));
        let ended = Ended {
            name: step.source.step.to_string(),
            kind: SpanKind::Internal,
            times: step.queued_at..step.ended_at(),
            attributes,
            outcome: step.outcome.clone(),
        };
        let own = above.below((step.mark, step.source.attempt, step.queued_at));
        self.send(above, own, run, workflow, ended);
    }

    fn send(&self, above: Span, own: Span, run: RunId, workflow: &str, ended: Ended) {
        let Some(batches) = &self.batches else { return };
        let Ended { name, kind, times, mut attributes, outcome } = ended;
        attributes.extend([
            KeyValue::new("levada.run", run.to_string()),
            KeyValue::new("levada.workflow", workflow.to_owned()),
            KeyValue::new("levada.status", outcome.name()),
        ]);
        let status = match outcome {
            Outcome::Failed(error) => {
                let class = error.class.unwrap_or_else(|| error.kind.name().to_owned());
                attributes.push(KeyValue::new("error.type", class));
                Status::error(error.message)
            }
            _ => Status::Unset,
        };
        let (trace, state) = (TraceId::from_bytes(own.trace), Default::default());
        batches.on_end(SpanData {
            span_context: SpanContext::new(trace, own.id.into(), TraceFlags::SAMPLED, false, state),
            parent_span_id: above.id.into(),
            parent_span_is_remote: kind == SpanKind::Server && above.id != 0,
            span_kind: kind,
            name: name.into(),
            start_time: UNIX_EPOCH + Duration::from_micros(times.start),
            end_time: UNIX_EPOCH + Duration::from_micros(times.end),
            attributes,
            dropped_attributes_count: 0,
            events: Default::default(),
            links: Default::default(),
            status,
            instrumentation_scope: InstrumentationScope::builder("levada").build(),
        });
    }

    /// Sends the spans that are still waiting. Blocks.
    pub fn finish(&self) {
        self.batches.iter().for_each(|batches| _ = batches.shutdown_with_timeout(LAST_BATCH));
    }
}
