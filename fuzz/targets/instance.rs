//! What an instance sends. A result that is accepted stays one value inside another.

#![no_main]

#[allow(dead_code, reason = "the agent reads the rest")]
#[path = "../../agent/instance/src/native/message.rs"]
mod message;

use bytes::{BufMut, Bytes};
use levada_proto::value::Part;
use levada_proto::{Blob, Value};
use message::{Contents, Message, SentPart};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    receive(bytes);
    receive(&as_result(bytes));
});

/// A sound `Return` around any text. Chance seldom changes a text and its length together.
fn as_result(text: &[u8]) -> Vec<u8> {
    let mut frame = vec![0, 0, 0, 0, 18];
    // Nothing held; one part, with no holes, offset or buffer.
    [0, 1, 0, 0, 0].into_iter().for_each(|number| frame.put_u32_le(number));
    frame.put_u64_le(text.len() as u64);
    frame.put_slice(text);
    frame
}

fn receive(frame: &[u8]) {
    let Some((header, body)) = frame.split_first_chunk() else { return };
    // The length is not held to, or nearly every mutation would end here.
    let Ok((kind, _)) = message::header(*header, 1 << 20) else { return };
    let decoded = message::decode(kind, Bytes::copy_from_slice(body));
    let Ok(Message::Return { result: Ok(parts), .. }) = decoded else { return };
    let Ok(Ok(result)) = message::value(parts.into_iter().map(look_up).collect()) else { return };

    let passed_on = Value::list(vec![result.clone(), Value::Null]).to_parts();
    if let Ok(outer) = Value::from_parts(passed_on).unwrap().to_json() {
        assert_eq!(outer.text, format!("[{},null]", result.to_json().unwrap().text));
    }
}

fn look_up(SentPart { kind, offset, contents }: SentPart) -> Part {
    let blob = match contents {
        Contents::Inline(bytes) => Blob::Heap(bytes),
        Contents::Buffer { length, .. } => vec![b'1'; length % 100_000].into(),
    };
    Part { kind, offset, blob }
}
