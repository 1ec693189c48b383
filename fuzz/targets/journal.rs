//! A journal's files, and the payloads in them. What opens can be written to, and opens again.

#![no_main]

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use levada_home::payload;
use levada_journal::{Change, Journal, Name, Options, Slot};
use levada_proto::{Blob, NodeId, RunId};
use levada_sim::disk::Disk;

const NEW_RUN: RunId = RunId { home: NodeId(9), boot: u64::MAX, serial: 12_345, nonce: 0 };

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    levada_sim::in_virtual_time(async {
        let bytes = Bytes::copy_from_slice(input);
        _ = payload::read_end(bytes.clone());
        _ = payload::read_value(bytes, async |piece| Blob::Heap(piece))
            .await
            .map(|value| value.to_json());

        let disk = Disk::holding(segments(input));
        let options = Options { segment_bytes: 1024, salvage: true };
        let Ok((opened, writer)) = Journal::open(disk.clone(), options).await else { return };
        tokio::spawn(writer.run());
        for run in opened.journal.runs() {
            _ = opened.journal.read(run, Slot::Input).await;
            opened.journal.bytes_of(run);
        }
        let head = Change::Put(Slot::Head, vec![b"new".to_vec().into()]);
        opened.journal.commit(NEW_RUN, vec![head]).await.unwrap();
        tokio::time::sleep(Duration::from_secs(60)).await;
        let (again, _) = Journal::open(Disk::holding(disk.contents()), options).await.unwrap();
        assert!(opened.heads.iter().all(|head| again.heads.contains(head)));
        assert!(again.heads.contains(&(NEW_RUN, "new".into())));
    });
});

/// Chance would never find a checksum, so the input is cut into pieces, and most get a sound header.
fn segments(input: &[u8]) -> BTreeMap<Name, Vec<u8>> {
    let mut files = BTreeMap::<Name, Vec<u8>>::new();
    for piece in input.split(|byte| *byte == 0xfe) {
        let Some((&[choice, oldest, before, before_offset], entries)) = piece.split_first_chunk()
        else {
            continue;
        };
        let number = u32::from(choice % 4) + 1;
        let file = files.entry(Name::Segment(number)).or_default();
        if choice < 200 {
            let fields = [
                entries.len() as u32,
                crc32fast::hash(entries),
                oldest.into(),
                (before % 8).into(),
                before_offset.into(),
            ];
            let header = [&b"LVJ\x01"[..], fields.map(u32::to_le_bytes).as_flattened()].concat();
            let place = [number, file.len() as u32].map(u32::to_le_bytes);
            let seal = crc32fast::hash(&[&header, place.as_flattened()].concat());
            file.extend(header.into_iter().chain(seal.to_le_bytes()));
        }
        file.extend(entries);
    }
    files
}
