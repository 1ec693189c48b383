//! Pulling, and not pulling.

use futures_util::future::join_all;
use levada_rig::Containerd;
use levada_runtime::Exit;

use crate::fixture::{Fixture, assert_says};

/// The module is in the upper layer, and the interpreter in the lower.
async fn run_python(fixture: &Fixture, name: &str) {
    let ended = fixture.run(name, "import json; print(json.dumps([1]))").await;
    assert_eq!(ended, (Exit::Code(0), "[1]\n".into()));
}

/// Releasing a lease makes containerd collect all that nothing refers to.
fn collect_garbage(rig: &Containerd) {
    rig.ctr(&["leases", "create", "--id", "collect"]);
    rig.ctr(&["leases", "delete", "--sync", "collect"]);
}

#[tokio::test]
async fn an_image_is_pulled_once() {
    let Some(rig) = Containerd::start() else { return };
    let first = Fixture::for_containers(&rig, "first").await;
    join_all(["a", "b", "c"].map(|name| run_python(&first, name))).await;
    let requests = rig.registry_requests();
    let blobs = requests.iter().filter(|path| path.contains("/blobs/"));
    assert_eq!(blobs.count(), 3, "a configuration and two layers: {requests:?}");
    assert_eq!(requests.iter().filter(|path| path.ends_with("/manifests/test")).count(), 1);

    collect_garbage(&rig);
    assert_eq!(rig.ctr(&["content", "list", "--quiet"]).lines().count(), 5);
    assert_eq!(rig.ctr(&["snapshots", "list"]).matches("Committed").count(), 2);
    run_python(&Fixture::for_containers(&rig, "second").await, "a").await;
    assert_eq!(rig.registry_requests(), requests);

    rig.ctr(&["images", "remove", "--sync", rig.image()]);
    run_python(&first, "after-removal").await;
}

#[tokio::test]
async fn several_agents_pull_at_once() {
    let Some(rig) = Containerd::start() else { return };
    let sites =
        join_all(["a", "b", "c", "d"].map(|owner| Fixture::for_containers(&rig, owner))).await;
    join_all(sites.iter().map(|fixture| run_python(fixture, "one"))).await;
    assert_eq!(rig.leftovers(), [""; 0]);
}

#[tokio::test]
async fn an_image_loaded_by_other_means_is_unpacked() {
    let Some(rig) = Containerd::start() else { return };
    rig.ctr(&["content", "fetch", "--plain-http", rig.image()]);
    let requests = rig.registry_requests();
    run_python(&Fixture::for_containers(&rig, "test").await, "one").await;
    assert_eq!(rig.registry_requests(), requests);
}

#[tokio::test]
async fn blobs_of_another_namespace_are_not_downloaded_again() {
    let Some(rig) = Containerd::start() else { return };
    rig.ctr(&["--namespace", "other", "content", "fetch", "--plain-http", rig.image()]);
    let blobs = || rig.registry_requests().iter().filter(|path| path.contains("/blobs/")).count();
    let before = blobs();
    run_python(&Fixture::for_containers(&rig, "test").await, "one").await;
    assert_eq!(blobs(), before);
}

#[tokio::test]
async fn a_missing_image_is_explained() {
    let Some(rig) = Containerd::start() else { return };
    let fixture = Fixture::for_containers(&rig, "test").await;
    let (mut launch, _listener) = fixture.launch("one", "");
    let missing = format!("{}-typo", rig.image());
    for (image, cause) in [(&*missing, "manifest unknown"), ("Not an image", "write it like")] {
        launch.image = Some(image.into());
        assert_says(fixture.runtime.start(&launch).await.err().unwrap(), &[image, cause]);
    }
    assert_eq!(rig.leftovers(), [""; 0]);
}
