//! containerd is killed at any moment, and once it is back nothing is left of what it was doing.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use levada_rig::Containerd;
use levada_runtime::Error;
use tokio::time::sleep;

use crate::fixture::{Fixture, HANG};

/// Starts two containers and removes them. False if containerd went away during a start.
async fn come_and_go(fixture: &Fixture, name: &str) -> bool {
    let one = async |_| {
        let (launch, _listener) = fixture.launch(&format!("{name}-{}", fastrand::u32(..)), HANG);
        match fixture.runtime.start(&launch).await {
            Ok((sandbox, _)) => sandbox.remove().await,
            Err(Error::Away { .. }) => return false,
            Err(error) => panic!("{name}: {error}"),
        }
        true
    };
    !join_all([0, 1].map(one)).await.contains(&false)
}

async fn restart_after(mut rig: Containerd, moment: Duration) -> Containerd {
    sleep(moment).await;
    let restart = move || {
        rig.signal("KILL");
        rig.start_again();
        rig
    };
    tokio::task::spawn_blocking(restart).await.unwrap()
}

async fn assert_clears(rig: &Containerd, moment: Duration) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while let left @ [_, ..] = &[rig.leftovers(), rig.traces()].concat()[..] {
        assert!(Instant::now() < deadline, "killed after {moment:?}, it left {left:#?}");
        sleep(Duration::from_millis(100)).await;
    }
}

#[tokio::test]
async fn a_restart_during_a_pull_a_start_or_a_removal_leaves_nothing() {
    const MOMENTS: u32 = 8;
    let Some(mut rig) = Containerd::start() else { return };
    let fixture = Fixture::for_containers(&rig, "test").await;
    // Ever later, until the pull gets through.
    for n in 0.. {
        let (name, moment) = (format!("pull-{n}"), Duration::from_millis(30) * 3u32.pow(n));
        let pulled;
        (pulled, rig) = tokio::join!(come_and_go(&fixture, &name), restart_after(rig, moment));
        assert_clears(&rig, moment).await;
        if pulled {
            break;
        }
    }
    while !come_and_go(&fixture, "reconnects").await {}
    let began = Instant::now();
    assert!(come_and_go(&fixture, "timed").await);
    let length = began.elapsed();
    for n in 0..MOMENTS {
        let (name, moment) = (format!("run-{n}"), length * n / MOMENTS);
        (_, rig) = tokio::join!(come_and_go(&fixture, &name), restart_after(rig, moment));
        assert_clears(&rig, moment).await;
    }
}

#[tokio::test]
async fn half_a_snapshot_fails_no_pull_and_no_start() {
    let Some(rig) = Containerd::start() else { return };
    let fixture = Fixture::for_containers(&rig, "test").await;
    rig.leave_half_a_snapshot();
    let (launch, _listener) = fixture.launch("first", HANG);
    let (first, _) = fixture.runtime.start(&launch).await.unwrap();
    rig.leave_half_a_snapshot();
    assert!(come_and_go(&fixture, "next").await);
    first.remove().await;
}
