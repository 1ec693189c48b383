//! Tars that would write outside their folder, or that cannot be written at all.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use tar::EntryType::{Block, Char, Directory, Fifo, Link, Symlink, XHeader};

use super::Tar;
use crate::harness::{Cluster, assert_says};

fn named(cluster: &Cluster, name: &str) -> Vec<PathBuf> {
    let all = walkdir::WalkDir::new(cluster.user.path("")).into_iter().flatten();
    all.filter(|entry| entry.file_name() == name).map(|entry| entry.into_path()).collect()
}

#[test]
fn an_uploaded_folder_cannot_write_outside_its_place() {
    let cluster = Cluster::start(1, "", "");
    cluster.user.write("outside/kept", "as it was");
    let [outside, kept, escaped] = ["outside", "outside/kept", "outside/escaped"]
        .map(|name| cluster.user.path(name).into_os_string().into_string().unwrap());
    let app = || Tar::with("steps: []");
    let (out, odd) = ("outside the folder", "not a plain file");
    // Folders are unpacked three or more deep in the home, so even an escape would stay in that.
    let tars = [
        (app().file("../../../escaped", "x"), out),
        (app().file("a/../../escaped", "x"), out),
        (app().file(&format!("{}../escaped", "./".repeat(100)), "x"), out),
        (app().file(&escaped, "x"), out),
        (app().entry(XHeader, "pax", "", "19 path=../escaped\n").file("harmless", "x"), out),
        (app().entry(Directory, "../escaped", "", ""), out),
        (app().entry(Symlink, "door", &outside, "").file("door/escaped", "x"), out),
        (app().entry(Symlink, "door", "..", "").file("door/escaped", "x"), out),
        (app().entry(Symlink, "door", &kept, "").file("door", "x"), out),
        (app().entry(Symlink, "a/door", "../..", ""), out),
        (app().entry(Symlink, "a/top", "..", "").entry(Symlink, "door", "a/top/..", ""), out),
        (
            app().entry(Symlink, "a/top", "..", "").entry(Symlink, "a/top/door", "..", ""),
            "share a name",
        ),
        (
            app().entry(Symlink, "a/top/door", "..", "").entry(Symlink, "a/top", "..", ""),
            "share a name",
        ),
        (app().entry(Link, "door", &kept, "").file("door", "x"), odd),
        (app().entry(Char, "escaped", "", ""), odd),
        (app().entry(Block, "escaped", "", ""), odd),
        (app().entry(Fifo, "escaped", "", ""), odd),
        (app().file(".", "x"), "no file can have that name"),
        (app().file("a", "x").file("a/b/escaped", "x"), "share a name"),
        (app().file("a/b/escaped", "x").file("a", "x"), "share a name"),
        (app().file(&"n".repeat(256), "x"), "each name in it 255"),
        (app().file(&"n/".repeat(3000), "x"), "may have 1024 bytes"),
    ];
    let upload = |name: &str, tar: &[u8]| {
        cluster.agent(0).send("PUT", &format!("/v1/workflows/{name}"), "application/x-tar", tar)
    };
    for (tar, why) in tars {
        assert_says(upload("app", &tar.bytes()).json(400)["detail"].as_str().unwrap(), &[why]);
    }
    assert_eq!(upload("..%2F..%2Fescaped", &app().bytes()).status, 400);
    assert_eq!(named(&cluster, "escaped"), [""; 0].map(PathBuf::from));
    assert_eq!(std::fs::read_to_string(kept).unwrap(), "as it was");

    upload("app", &app().file("tool", "asks to be set-user-id").bytes()).json(200);
    let [tool] = &named(&cluster, "tool")[..] else { panic!("the agent has one copy") };
    assert_eq!(tool.metadata().unwrap().permissions().mode() & 0o7777, 0o755);
}
