use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};

use std::sync::Arc;
use std::time::{Duration, Instant};

use levada_proto::Blob;
use prometheus::IntGauge;

use super::*;
use crate::allocator::{Allocator, IDLE_TIMEOUT};

const MIB: usize = 1 << 20;

/// Starts a store with a floor of 8 MiB, and room for 8 MiB on disk.
fn store(disk: Disk) -> Store {
    let gauge = || IntGauge::new("any", "any").unwrap();
    Store::start(
        Options {
            quota: Arc::new(Quota::new(8 << 20, 0, [gauge(), gauge(), gauge()])),
            max_buffers: 16,
            disk,
            spill_dir: std::env::temp_dir(),
            max_spilled_bytes: 8 << 20,
            live_bytes: [gauge(), gauge(), gauge()],
        },
        None,
    )
}

fn allocator(store: &Store) -> &Allocator {
    &store.0.tiers.allocator
}

/// Returns the MiB of live values in memory and on disk.
fn live_mib(store: &Store) -> [usize; 2] {
    [Tier::Memory, Tier::Disk].map(|tier| allocator(store).live_bytes(tier).get() as usize / MIB)
}

async fn adopt(pool: &BufferPool, byte: u8, mib: usize) -> Blob {
    pool.adopt(vec![byte; mib * MIB].into()).await.unwrap()
}

fn is_all(blob: &Blob, byte: u8) -> bool {
    blob.contents().unwrap() == vec![byte; blob.len()]
}

async fn until(condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.unwrap();
}

fn with_and_without_io_uring(test: impl AsyncFn(Store)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    for disk in [Disk::start("test").unwrap(), Disk::default()] {
        runtime.block_on(async { test(store(disk)).await });
    }
}

#[tokio::test]
async fn a_buffer_is_used_again_only_by_its_own_writer_and_pool() {
    let store = store(Disk::default());
    let (ours, theirs) = (store.new_pool(), store.new_pool());
    let id_of = async |pool: &BufferPool, instance| {
        pool.grant(instance, MIB, Fill::Zeros).await.unwrap().buffer().id
    };
    let first = id_of(&ours, 1).await;
    assert_ne!(id_of(&ours, 2).await, first);
    assert_ne!(id_of(&theirs, 1).await, first);
    assert_eq!(id_of(&ours, 1).await, first);

    let blob = adopt(&ours, 7, 1).await;
    assert!(matches!(ours.lend(&blob).await, Ok(Opened::Buffer(..))));
    assert!(matches!(theirs.lend(&blob).await, Ok(Opened::Bytes(_))));
}

#[test]
fn values_fill_memory_then_the_disk_and_are_then_refused() {
    with_and_without_io_uring(async |store| {
        let pool = store.new_pool();
        drop(adopt(&pool, 0, 7).await);
        let first = adopt(&pool, 1, 6).await;
        let second = pool.receive(&mut &vec![2; 5 * MIB][..], 5 * MIB).await.unwrap().unwrap();
        assert_eq!(live_mib(&store), [6, 5]);
        assert!(pool.adopt(vec![3; 4 * MIB].into()).await.unwrap_err().contains("--spill-limit"));
        let mut stream = &vec![3; 4 * MIB + 1][..];
        assert!(pool.receive(&mut stream, 4 * MIB).await.unwrap().is_err() && stream.len() == 1);
        assert!(pool.grant(1, usize::MAX, Fill::Zeros).await.is_none());
        assert!(is_all(&first, 1) && is_all(&second, 2));
        drop((first, second));
        assert_eq!(live_mib(&store), [0, 0]);
    });
}

#[test]
fn when_the_quota_shrinks_values_spill_unless_they_are_lent() {
    with_and_without_io_uring(async |store| {
        let (pool, quota) = (store.new_pool(), &allocator(&store).options.quota);
        quota.grow(8 << 20);
        let (lent, waiting) = (adopt(&pool, 1, 7).await, adopt(&pool, 2, 6).await);
        let loan = pool.lend(&lent).await;
        quota.shrink(8 << 20);
        until(|| live_mib(&store) == [7, 6] && !allocator(&store).is_over_quota()).await;
        assert!(loan.is_ok() && is_all(&lent, 1) && is_all(&waiting, 2));
    });
}

#[tokio::test]
async fn no_more_memory_is_lent_than_can_never_be_called_back() {
    let store = store(Disk::default());
    allocator(&store).options.quota.grow(100 << 20);
    let pool = store.new_pool();
    let (_first, value) = (pool.grant(1, 7 * MIB, Fill::Zeros).await, adopt(&pool, 1, 3).await);
    let _others = (pool.grant(1, 2 * MIB, Fill::Zeros).await, pool.lend(&value).await);
    assert_eq!(live_mib(&store), [7, 5]);
}

#[tokio::test]
async fn a_reader_cannot_write_and_a_writer_cannot_resize() {
    let loan = store(Disk::default()).new_pool().grant(1, MIB, Fill::Zeros).await.unwrap();
    assert!(File::from(loan.buffer().descriptor(false).unwrap()).write(b"x").is_err());
    assert!(File::from(loan.buffer().descriptor(true).unwrap()).set_len(1).is_err());
}

#[test]
fn a_buffer_gives_its_pages_or_blocks_back_though_an_instance_has_it_open() {
    with_and_without_io_uring(async |store| {
        let pool = store.new_pool();
        let loans = [
            pool.grant(1, 6 * MIB, Fill::Zeros).await.unwrap(),
            pool.grant(1, 6 * MIB, Fill::Zeros).await.unwrap(),
        ];
        let readers =
            loans.each_ref().map(|loan| File::from(loan.buffer().descriptor(false).unwrap()));
        let allocated = || {
            readers
                .each_ref()
                .map(|reader| reader.metadata().unwrap().blocks() as usize * 512 / MIB)
        };
        assert_eq!((live_mib(&store), allocated()), ([6, 6], [6, 6]));
        drop(loans);
        allocator(&store).free_idle_at(Some(Instant::now() + IDLE_TIMEOUT));
        until(|| allocated() == [0, 0]).await;
    });
}

#[test]
fn what_the_agent_has_read_does_not_change_when_the_instance_writes_again() {
    with_and_without_io_uring(async |store| {
        let pool = store.new_pool();
        let loan = pool.grant(1, 3 * MIB, Fill::Zeros).await.unwrap();
        let instance = File::from(loan.buffer().descriptor(true).unwrap());
        let pattern: Vec<u8> = (0..3 * MIB - 5).map(|at| (at % 251) as u8).collect();
        instance.write_all_at(&pattern, 0).unwrap();
        let blob = pool.written(&loan, pattern.len()).unwrap();
        drop(loan);
        let whole = blob.contents().unwrap();
        let chunk = open(&blob).await.unwrap().read_chunk(1).await.unwrap().unwrap();
        blob.stored_as::<StoredValue>().unwrap().spill().await.unwrap();
        instance.write_all_at(&vec![0; MIB], 0).unwrap();
        assert!(whole == pattern && chunk == pattern[1..][..chunk.len()]);
        assert!(blob.contents().unwrap() == pattern && live_mib(&store) == [0, 2]);
    });
}

#[test]
fn a_buffer_that_was_not_cleared_never_goes_to_a_grant_of_zeros() {
    with_and_without_io_uring(async |store| {
        let pool = store.new_pool();
        let first_byte = async |fill| {
            let loan = pool.grant(1, MIB / 8, fill).await.unwrap();
            let (instance, mut byte) = (File::from(loan.buffer().descriptor(true).unwrap()), [0]);
            instance.read_exact_at(&mut byte, 0).unwrap();
            instance.write_all_at(&[7], 0).unwrap();
            byte[0]
        };
        for (fill, found) in [(Fill::Any, 0), (Fill::Zeros, 0), (Fill::Any, 7), (Fill::Zeros, 0)] {
            assert_eq!(first_byte(fill).await, found);
        }
    });
}
