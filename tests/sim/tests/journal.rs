//! The journal alone, on files that are cut, changed and lost.

use std::collections::BTreeMap;
use std::time::Duration;

use levada_journal::{Change, Journal, Name, OpenError, Options, Slot};
use levada_proto::{NodeId, RunId};
use levada_sim::disk::{Disk, Health};
use levada_sim::in_virtual_time;

const SEGMENT_BYTES: u32 = 1024;

type Contents = BTreeMap<Name, Vec<u8>>;

fn id(serial: u64) -> RunId {
    RunId { home: NodeId(0), boot: 1, serial, nonce: 0 }
}

fn head(serial: u64) -> Vec<u8> {
    format!("the head of run {serial}").into_bytes()
}

fn put(slot: Slot, bytes: Vec<u8>) -> Vec<Change> {
    vec![Change::Put(slot, vec![bytes.into()])]
}

/// With the serials of its runs, whose heads are checked.
async fn open(disk: &Disk, salvage: bool) -> Result<(Journal<Disk>, Vec<u64>), OpenError> {
    let (opened, writer) =
        Journal::open(disk.clone(), Options { segment_bytes: SEGMENT_BYTES, salvage }).await?;
    tokio::spawn(writer.run());
    let serials = opened.heads.iter().map(|(run, bytes)| {
        assert_eq!(*bytes, head(run.serial));
        run.serial
    });
    Ok((opened.journal, serials.collect()))
}

async fn settle() {
    tokio::time::sleep(Duration::from_secs(60)).await;
}

fn used(segment: &[u8]) -> usize {
    segment.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1)
}

/// Forty runs in three segments, and where the log ended as each was acknowledged.
async fn forty_runs() -> (Contents, Vec<(Name, usize)>) {
    let (disk, mut ends) = (Disk::new(0), Vec::new());
    let (journal, _) = open(&disk, false).await.unwrap();
    for serial in 0..40 {
        journal.commit(id(serial), put(Slot::Head, head(serial))).await.unwrap();
        let lengths = disk.contents().into_iter().map(|(name, bytes)| (name, used(&bytes)));
        ends.extend(lengths.rev().find(|(_, length)| *length > 0));
    }
    settle().await;
    assert_eq!(ends[39].0, Name::Segment(3));
    (disk.contents(), ends)
}

#[test]
fn cut_at_every_byte_it_opens_with_every_acknowledged_run() {
    in_virtual_time(async {
        let (whole, ends) = forty_runs().await;
        for last in [2, 3] {
            for (length, is_zeroed) in
                (0..=used(&whole[&Name::Segment(last)])).flat_map(|at| [(at, false), (at, true)])
            {
                let mut contents = whole.clone();
                contents.retain(|name, _| *name <= Name::Segment(last));
                let segment = contents.get_mut(&Name::Segment(last)).unwrap();
                segment.truncate(length);
                segment.resize(if is_zeroed { SEGMENT_BYTES as usize } else { length }, 0);
                let disk = Disk::holding(contents);
                let (journal, runs) = open(&disk, false).await.unwrap();
                let acknowledged =
                    ends.partition_point(|end| *end <= (Name::Segment(last), length));
                assert!(
                    runs.iter().copied().eq(0..acknowledged as u64),
                    "cut at {length} of {last}: {runs:?}"
                );

                journal.commit(id(99), put(Slot::Head, head(99))).await.unwrap();
                let (_, later) = open(&Disk::holding(disk.contents()), false).await.unwrap();
                assert_eq!(later, [runs, vec![99]].concat());
            }
        }
    });
}

#[test]
fn a_changed_byte_before_the_last_batch_is_reported_and_salvage_loses_that_batch_alone() {
    in_virtual_time(async {
        let (whole, ends) = forty_runs().await;
        for (lost, &(name, end)) in ends[..39].iter().enumerate() {
            let start =
                ends[..lost].last().filter(|before| before.0 == name).map_or(0, |before| before.1);
            for at in start..end {
                let mut contents = whole.clone();
                contents.get_mut(&name).unwrap()[at] ^= 0x10;
                let disk = Disk::holding(contents.clone());
                let error = open(&disk, false)
                    .await
                    .err()
                    .unwrap_or_else(|| panic!("{name} opened with byte {at} changed"));
                assert_eq!(error.to_string(), format!("{name} is damaged at byte {start}"));
                assert_eq!(disk.contents(), contents, "a refusal changed the files");
                if at % 16 == 0 {
                    let (_journal, runs) = open(&disk, true).await.unwrap();
                    assert!(
                        runs.iter().copied().eq((0..40).filter(|serial| *serial != lost as u64))
                    );
                    settle().await;
                    assert_eq!(open(&Disk::holding(disk.contents()), false).await.unwrap().1, runs);
                }
            }
        }
    });
}

#[test]
fn a_segment_that_is_missing_or_short_is_reported() {
    in_virtual_time(async {
        let (whole, ends) = forty_runs().await;
        for name in [1, 2, 3].map(Name::Segment) {
            let mut contents = whole.clone();
            contents.remove(&name);
            let error = open(&Disk::holding(contents), false).await.err().unwrap();
            assert_eq!(error.to_string(), format!("{name} is missing"));
        }
        let (mut contents, (name, length)) = (whole, ends[3]);
        contents.get_mut(&name).unwrap().truncate(length);
        let error = open(&Disk::holding(contents), false).await.err().unwrap();
        assert_eq!(error.to_string(), format!("{name} is damaged at byte {length}"));
    });
}

#[test]
fn a_damaged_payload_is_an_error_and_never_wrong_bytes() {
    in_virtual_time(async {
        let disk = Disk::new(0);
        let (journal, _) = open(&disk, false).await.unwrap();
        journal.commit(id(1), put(Slot::Input, vec![7; 5000])).await.unwrap();
        assert_eq!(journal.read(id(1), Slot::Input).await.unwrap().unwrap(), vec![7; 5000]);
        let mut contents = disk.contents();
        contents.get_mut(&Name::Payload(0)).unwrap()[4000] = 8;
        let (journal, _) = open(&Disk::holding(contents), false).await.unwrap();
        let error = journal.read(id(1), Slot::Input).await.unwrap_err();
        assert!(error.to_string().contains("0.payload is damaged"), "{error}");
    });
}

#[test]
fn compaction_bounds_the_log_around_a_run_that_stays() {
    in_virtual_time(async {
        let disk = Disk::new(0);
        let (journal, _) = open(&disk, false).await.unwrap();
        journal.commit(id(0), put(Slot::Head, head(0))).await.unwrap();
        journal.commit(id(0), put(Slot::Input, vec![7; 5000])).await.unwrap();
        for serial in 1..1000 {
            journal.commit(id(serial), put(Slot::Head, head(serial))).await.unwrap();
            journal.forget(vec![(id(serial), vec![Change::ClearFrom(Slot::Head)])]).await.unwrap();
            assert!(disk.contents().len() <= 7, "{:?}", disk.contents().keys());
        }
        let (journal, runs) = open(&Disk::holding(disk.contents()), false).await.unwrap();
        assert_eq!(
            (runs, journal.read(id(0), Slot::Input).await.unwrap().unwrap()),
            (vec![0], vec![7; 5000].into())
        );
    });
}

#[test]
fn a_log_that_gets_no_more_commits_shrinks_once_its_disk_works_again() {
    levada_model::check_seeds(levada_model::seeds(0..50), |seed| {
        in_virtual_time(async {
            let disk = Disk::new(seed);
            let (journal, _) = open(&disk, false).await.unwrap();
            for serial in 0..100 {
                journal.commit(id(serial), put(Slot::Head, head(serial))).await.unwrap();
            }
            disk.set_health(Health::Failing);
            let clear = |serial| (id(serial), vec![Change::ClearFrom(Slot::Head)]);
            for serials in Vec::from_iter(0..100).rchunks(10) {
                while journal.forget(serials.iter().copied().map(clear).collect()).await.is_err() {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
            disk.set_health(Health::Sound);
            settle().await;
            assert!(disk.contents().len() <= 3, "{:?}", disk.contents().keys());
        })
    });
}

#[test]
fn slots_that_are_moved_keep_their_bytes_through_compaction_and_restarts() {
    in_virtual_time(async {
        let disk = Disk::new(0);
        let (journal, _) = open(&disk, false).await.unwrap();
        let slot = |number: usize| Slot::Step(number.to_string().into());
        // The last has a file of its own.
        let values = Vec::from_iter((0..20).map(|n| vec![n; if n == 19 { 5000 } else { 30 }]));
        for (number, value) in values.iter().enumerate() {
            journal.commit(id(0), put(slot(number), value.clone())).await.unwrap();
        }
        for turn in 1..200 {
            let first = turn * values.len();
            let moves = (first..first + values.len())
                .map(|to| Change::Move { from: slot(to - values.len()), to: slot(to) });
            journal.commit(id(0), moves.collect()).await.unwrap();
            let (again, _) = open(&Disk::holding(disk.contents()), false).await.unwrap();
            for (number, value) in values.iter().enumerate() {
                for journal in [&journal, &again] {
                    assert_eq!(
                        journal.read(id(0), slot(first + number)).await.unwrap().unwrap(),
                        value
                    );
                }
            }
        }
        assert!(!disk.contents().contains_key(&Name::Segment(1)), "nothing was compacted");
    });
}

#[test]
fn a_full_disk_is_told_while_a_whole_segment_is_left_for_runs_under_way() {
    in_virtual_time(async {
        let disk = Disk::new(0);
        let (journal, _) = open(&disk, false).await.unwrap();
        settle().await;
        disk.set_health(Health::Full);
        let mut written = 0;
        while journal.commit(id(written), put(Slot::Head, head(written))).await.is_ok() {
            settle().await;
            assert!(journal.spare_error().is_some());
            written += 1;
        }
        assert!(written > 15, "{written}");
        disk.set_health(Health::Sound);
        settle().await;
        assert!(journal.spare_error().is_none());
        journal.commit(id(written), put(Slot::Head, head(written))).await.unwrap();
        assert!(
            open(&Disk::holding(disk.contents()), false)
                .await
                .unwrap()
                .1
                .into_iter()
                .eq(0..=written)
        );
    });
}
