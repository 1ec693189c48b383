//! Where traces go, and how many: by the agent's options, or else by OpenTelemetry's variables.
//! The exporter reads those for headers and compression itself.

use std::time::Duration;
use std::{env, fs, io, thread};

use opentelemetry::{Key, KeyValue};
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::resource::{EnvResourceDetector, ResourceDetector};
use opentelemetry_sdk::trace::{BatchConfigBuilder, BatchSpanProcessor, SpanProcessor};
use reqwest::blocking::Client;
use reqwest::{Certificate, Identity};
use serde::{Deserialize, Serialize};

const PATH: &str = "/v1/traces";
/// The most spans that wait to be sent. More are dropped, so that a collector that is down holds up
/// no run.
const MAX_WAITING_SPANS: usize = 16_384;
const BATCH_DELAY: Duration = Duration::from_secs(1);
const TIMEOUT_MILLISECONDS: u64 = 10_000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TraceSettings {
    /// The URL of an OTLP/HTTP collector.
    pub endpoint: Option<String>,
    /// The share of runs to trace, among those that come with no `traceparent`.
    pub share: Option<f64>,
}

pub(super) struct Sampling {
    pub share: f64,
    /// True if the flag of a `traceparent` decides, where there is one.
    pub follows_caller: bool,
}

pub(super) fn sampling(settings: &TraceSettings) -> Sampling {
    let sampler = variable("TRACES_SAMPLER").filter(|_| settings.share.is_none());
    let sampler = sampler.unwrap_or("parentbased_always_on".into()).to_lowercase();
    let share = match sampler.trim_start_matches("parentbased_") {
        "always_off" => Some(0.0),
        "traceidratio" => variable("TRACES_SAMPLER_ARG").and_then(|share| share.parse().ok()),
        _ => settings.share,
    };
    Sampling { share: share.unwrap_or(1.0), follows_caller: sampler.starts_with("parentbased_") }
}

/// Starts the sender of spans. Returns `None` if nothing is to be traced.
pub(super) fn exporter(
    settings: &TraceSettings,
    node: &str,
) -> io::Result<Option<BatchSpanProcessor>> {
    let Some(url) = endpoint(settings) else { return Ok(None) };
    let failed = |why: String| io::Error::other(format!("cannot send traces: {why}"));
    // A blocking client may not be made on a thread that runs tokio.
    let client =
        thread::spawn(client).join().expect("making a client does not panic").map_err(failed)?;
    let exporter = SpanExporter::builder().with_http().with_http_client(client).with_endpoint(url);
    let exporter = exporter.build().map_err(|why| failed(why.to_string()))?;
    let mut config = BatchConfigBuilder::default();
    if variable("BSP_MAX_QUEUE_SIZE").is_none() {
        config = config.with_max_queue_size(MAX_WAITING_SPANS);
    }
    if variable("BSP_SCHEDULE_DELAY").is_none() {
        config = config.with_scheduled_delay(BATCH_DELAY);
    }
    let mut batches =
        BatchSpanProcessor::builder(exporter).with_batch_config(config.build()).build();
    batches.set_resource(&resource(node));
    Ok(Some(batches))
}

fn endpoint(settings: &TraceSettings) -> Option<String> {
    let below = |url: &str| url.trim_end_matches('/').trim_end_matches(PATH).to_owned() + PATH;
    if let Some(url) = &settings.endpoint {
        return Some(below(url));
    }
    let is_off = variable("SDK_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true"))
        || variable("TRACES_EXPORTER").is_some_and(|it| !it.to_lowercase().contains("otlp"));
    let shared = || variable("EXPORTER_OTLP_ENDPOINT").map(|url| below(&url));
    let url = variable("EXPORTER_OTLP_TRACES_ENDPOINT").or_else(shared).filter(|_| !is_off)?;
    if exporter_variable("PROTOCOL").is_some_and(|it| it.eq_ignore_ascii_case("grpc")) {
        tracing::warn!(
            "nothing is traced: the OTEL_ variables ask for gRPC; give --otlp-endpoint the collector's HTTP port"
        );
        return None;
    }
    Some(url)
}

fn client() -> Result<Client, String> {
    let file = |name| {
        let read =
            |path: String| fs::read(&path).map_err(|why| format!("cannot read {path}: {why}"));
        exporter_variable(name).map(read).transpose()
    };
    let timeout = exporter_variable("TIMEOUT").and_then(|text| text.parse().ok());
    let (authority, own) =
        (file("CERTIFICATE")?, file("CLIENT_CERTIFICATE")?.zip(file("CLIENT_KEY")?));
    let build = || {
        let mut client = Client::builder()
            .timeout(Duration::from_millis(timeout.unwrap_or(TIMEOUT_MILLISECONDS)));
        if let Some(pem) = authority {
            client = client.tls_certs_only(Certificate::from_pem_bundle(&pem)?);
        }
        if let Some((certificate, key)) = own {
            client = client.identity(Identity::from_pem(&[certificate, key].join(&b'\n'))?);
        }
        client.build()
    };
    build().map_err(|why: reqwest::Error| format!("check the OTEL_ variables' certificates: {why}"))
}

fn resource(node: &str) -> Resource {
    let given = EnvResourceDetector::new().detect();
    let listed = || given.get(&Key::from_static_str("service.name")).map(|name| name.to_string());
    let name = variable("SERVICE_NAME").or_else(listed).unwrap_or("levada".into());
    Resource::builder()
        .with_service_name(name)
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .with_attribute(KeyValue::new("service.instance.id", node.to_owned()))
        .build()
}

/// Reads `OTEL_` and that name. An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    env::var(format!("OTEL_{name}")).ok().filter(|value| !value.is_empty())
}

/// Reads a setting of the exporter, of which the form for traces comes first.
fn exporter_variable(name: &str) -> Option<String> {
    variable(&format!("EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("EXPORTER_OTLP_{name}")))
}
