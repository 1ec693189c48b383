use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc;
use std::time::Duration;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;

use super::shop;
use crate::harness::{Finish, TOKEN, User};

/// An OTLP/HTTP collector, and the spans that it gets.
fn collector() -> (String, mpsc::Receiver<Span>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, (spans, received)) =
        (format!("http://{}", listener.local_addr().unwrap()), mpsc::channel());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten().map(BufReader::new) {
            let lines = stream.by_ref().lines().map(|line| line.unwrap().to_lowercase());
            let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            assert_eq!(head[0], "post /v1/traces http/1.1");
            let length = head.iter().find_map(|line| line.strip_prefix("content-length: "));
            let mut body = vec![0; length.unwrap().parse().unwrap()];
            stream.read_exact(&mut body).unwrap();
            let answer = b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";
            stream.get_mut().write_all(answer).unwrap();
            let resources = ExportTraceServiceRequest::decode(&*body).unwrap().resource_spans;
            let scopes = resources.into_iter().flat_map(|resource| resource.scope_spans);
            scopes.flat_map(|scope| scope.spans).for_each(|span| _ = spans.send(span));
        }
    });
    (url, received)
}

#[test]
fn a_run_on_three_nodes_is_one_trace_under_its_callers_span() {
    let (url, received) = collector();
    let cluster = shop(&format!("--otlp-endpoint {url} --otlp-sample 0"));
    let http: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
    let invoke = |trace: &str, flags: &str| {
        http.post(format!("{}/v1/workflows/shop/invoke", cluster.agent(1).url))
            .header("authorization", format!("Bearer {TOKEN}"))
            .header("traceparent", format!("00-{}-{}-{flags}", trace.repeat(16), "07".repeat(8)))
            .send("{}")
            .unwrap()
    };
    // One is not sampled, and the other's header is void, which leaves it to the share.
    invoke("01", "00");
    invoke("zz", "01");
    invoke("03", "01");

    let next = |_| received.recv_timeout(Duration::from_secs(120)).unwrap();
    let spans = Vec::from_iter((0..8).map(next));
    assert!(spans.iter().all(|span| span.trace_id == [3; 16]));
    let (runs, steps): (Vec<_>, Vec<_>) = spans.iter().partition(|span| span.name == "shop");
    assert_eq!((runs.len(), &*runs[0].parent_span_id), (1, &[7; 8][..]));
    assert!(steps.iter().all(|step| step.parent_span_id == runs[0].span_id));
    let has_failed = |span: &Span| span.status.as_ref().is_some_and(|status| status.code == 2);
    let mut names = Vec::from_iter(steps.iter().map(|step| (&*step.name, has_failed(step))));
    names.sort_unstable();
    let well = |name| (name, false);
    assert_eq!(
        names,
        [
            well("aside"),
            well("last"),
            well("load"),
            well("quick"),
            ("quick", true),
            well("slow"),
            well("slower")
        ]
    );
}

#[test]
fn the_standard_variables_say_where_traces_go_and_how_many() {
    let ((url, received), user) = (collector(), User::new());
    let whole = format!("{url}/v1/traces");
    for (name, variables) in [
        ("disabled", [("EXPORTER_OTLP_ENDPOINT", &*url), ("SDK_DISABLED", "true")]),
        ("unsampled", [("EXPORTER_OTLP_ENDPOINT", &url), ("TRACES_SAMPLER", "always_off")]),
        ("shared", [("EXPORTER_OTLP_ENDPOINT", &url), ("EXPORTER_OTLP_PROTOCOL", "http/protobuf")]),
        (
            "own",
            [
                ("EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1"),
                ("EXPORTER_OTLP_TRACES_ENDPOINT", &whole),
            ],
        ),
    ] {
        user.workflow(name, "steps: [{value: 1}]", "");
        let variables = variables.map(|(name, value)| (format!("OTEL_{name}"), value));
        user.levada("run").arg(name).envs(variables).ends_with(0);
    }
    let next = |_| received.recv_timeout(Duration::from_secs(60)).unwrap().name;
    assert_eq!([0, 1].map(next), ["shared", "own"]);
}
