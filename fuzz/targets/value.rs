//! JSON from a client, and the same bytes as a value's parts from a peer.

#![no_main]

use levada_proto::Value;
use levada_proto::value::{Part, PartKind};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(value) = Value::from_json(bytes) {
        let json = value.to_json().unwrap().text;
        assert_eq!(Value::from_json(json.as_bytes()).unwrap().to_json().unwrap().text, json);
        assert_eq!(sent(&value).to_json().unwrap().text, json);
    }
    // UTF-8 never holds this byte.
    let parts = bytes.split(|byte| *byte == 0xff).filter_map(part).collect();
    if let Ok(value) = Value::from_parts(parts) {
        let shown = |value: &Value| {
            let json = value.to_json().ok()?;
            let blobs = json.blobs.into_iter().map(|(at, blob)| (at, blob.contents().unwrap()));
            Some((json.text, blobs.collect::<Vec<_>>()))
        };
        assert_eq!(shown(&sent(&value)), shown(&value));
    }
});

fn part(bytes: &[u8]) -> Option<Part> {
    let ([holes, offset], contents) = bytes.split_first_chunk()?;
    let kind = match holes {
        ..8 => PartKind::Json { holes: (*holes).into() },
        _ => PartKind::Bytes,
    };
    Some(Part { kind, offset: (*offset).into(), blob: contents.to_vec().into() })
}

fn sent(value: &Value) -> Value {
    Value::from_parts(value.to_parts()).unwrap()
}
