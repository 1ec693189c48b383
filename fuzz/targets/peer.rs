//! What another agent sends. A message that is accepted reads the same when it is sent on.

#![no_main]

use std::io;

use levada_proto::Blob;
use levada_proto::peer::Message;
use levada_net::{wire};
use levada_net::wire::{Destination};
use tokio::io::AsyncRead;

struct Full;

impl Destination for Full {
    async fn receive(
        &self,
        _: &mut (impl AsyncRead + Send + Unpin),
        _: usize,
    ) -> io::Result<Result<Blob, String>> {
        Ok(Err("there is no room".into()))
    }
}

fn read(mut stream: &[u8]) -> io::Result<Message> {
    levada_sim::in_virtual_time(wire::read(&mut stream, |plan| (plan.0 % 2 == 0).then_some(Full)))
}

fn written(message: Message) -> Vec<u8> {
    let mut bytes = Vec::new();
    wire::put_small(&mut bytes, message).unwrap();
    bytes
}

libfuzzer_sys::fuzz_target!(|stream: &[u8]| {
    let Ok(message) = read(stream) else { return };
    let text = |message: &Message| format!("{:?} {:?}", message.kind, message.value.to_json());
    assert_eq!(text(&read(&written(message.clone())).unwrap()), text(&message));
});
