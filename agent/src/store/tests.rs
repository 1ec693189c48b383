use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;

use super::*;
use crate::disk::Reactor;

const MIB: usize = 1 << 20;

fn store(disk: Disk) -> Arc<Store> {
    let limits = Limits { bytes: 8 * MIB as u64, buffers: 4 };
    Store::new(limits, disk, IntGauge::new("live", "live").unwrap())
}

async fn id_of(pool: &Pool, writer: Writer) -> u32 {
    pool.lease(writer, MIB).await.unwrap().buffer.id
}

#[tokio::test]
async fn a_buffer_is_used_again_only_by_its_own_writer_and_pool() {
    let store = store(Disk::default());
    let (ours, theirs) = (store.new_pool(), store.new_pool());
    let first = id_of(&ours, Writer::Instance(1)).await;
    assert_ne!(id_of(&ours, Writer::Instance(2)).await, first);
    assert_ne!(id_of(&theirs, Writer::Instance(1)).await, first);
    assert_eq!(id_of(&ours, Writer::Instance(1)).await, first);

    let blob = ours.adopt(vec![7; MIB].into()).await;
    assert!(ours.lease_of(&blob).is_some() && theirs.lease_of(&blob).is_none());
}

#[tokio::test]
async fn a_value_is_released_with_its_last_reader() {
    let store = store(Disk::default());
    let pool = store.new_pool();
    let first = pool.adopt(vec![1; MIB].into()).await;
    let second = first.clone();
    drop(first);
    let other = pool.adopt(vec![2; MIB].into()).await;
    assert!(second.iter().all(|byte| *byte == 1));
    drop(other);
    assert_eq!(store.live_bytes.get(), MIB as i64);
    drop(second);
    assert_eq!(store.live_bytes.get(), 0);
}

#[tokio::test]
async fn a_full_store_frees_idle_buffers_before_it_refuses() {
    let pool = store(Disk::default()).new_pool();
    let held = pool.lease(Writer::Instance(1), 6 * MIB).await.unwrap();
    assert!(pool.lease(Writer::Instance(2), 3 * MIB).await.is_none());
    assert!(!pool.adopt(vec![0; 3 * MIB].into()).await.is_stored());
    drop(held);
    assert!(pool.lease(Writer::Instance(2), 3 * MIB).await.is_some());
    assert!(pool.lease(Writer::Instance(2), usize::MAX).await.is_none());
}

#[tokio::test]
async fn a_reader_cannot_write_and_a_writer_cannot_resize() {
    let lease = store(Disk::default()).new_pool().lease(Writer::Agent, MIB).await.unwrap();
    assert!(File::from(lease.buffer.descriptor(false).unwrap()).write(b"x").is_err());
    assert!(File::from(lease.buffer.descriptor(true).unwrap()).set_len(1).is_err());
}

#[test]
fn an_idle_buffer_gives_its_pages_back_with_and_without_io_uring() {
    let plain = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    for reactor in [Reactor::new().unwrap(), Reactor::Plain(plain)] {
        reactor.run(async |disk| {
            let store = store(disk);
            let lease = store.new_pool().lease(Writer::Agent, 3 * MIB).await.unwrap();
            let reader = File::from(lease.buffer.descriptor(false).unwrap());
            let allocated = || reader.metadata().unwrap().blocks() as usize * 512;
            assert!(allocated() >= 3 * MIB);
            drop(lease);
            store.free_unused(Instant::now() + IDLE_LIFE);
            let emptied = async {
                while allocated() > 0 {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
            };
            tokio::time::timeout(Duration::from_secs(30), emptied).await.unwrap();
        });
    }
}
