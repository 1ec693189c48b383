//! An instance that breaks the protocol ends, and nothing else does.

use serde_json::json;

use super::{MemoryCap, pid_of};
use crate::harness::{Api, Daemon, User, assert_says, eventually, under_load};

const YAML: &str = "
functions: {act: {handler: main.act, memory: 128Mi, max_instances: 1, timeout: 1m}}
steps: [{call: act, with: {how: '${ input }'}}]
";

/// The names are those of `frames.py`.
const OFFENCES: [(&str, &str); 24] = [
    ("noise", "unknown kind"),
    ("unknown kind", "unknown kind"),
    ("the agent's kind", "unknown kind"),
    ("ready again", "out of turn"),
    ("huge result", "began a message of 4294967295 bytes"),
    ("huge exception", "began a message"),
    ("huge request", "began a message"),
    ("ragged request", "cut short"),
    ("empty result", "cut short"),
    ("no parts", "cut short"),
    ("countless parts", "cut short"),
    ("countless held", "more buffers than there are"),
    ("countless holes", "do not fit together"),
    ("long part", "cut short"),
    ("padding", "more than its result"),
    ("no such hole", "do not fit together"),
    ("two values", "not JSON"),
    ("not UTF-8", "not JSON"),
    ("another's buffer", "not its to give"),
    ("past its buffer", "not its to give"),
    ("one buffer often", "not its to give"),
    ("held and returned", "not its to give"),
    ("bad exception", "cannot be read"),
    ("descriptors", "passed a descriptor"),
];

fn serve(user: &User) -> (Daemon, Api, i32) {
    user.workflow("rogue", YAML, include_str!("frames.py"));
    user.workflow("bystander", YAML, "import os\ndef act(how): return os.getpid()");
    let (dev, api) = user.dev("rogue bystander");
    (dev, api, pid_of(user, "local-agent"))
}

#[track_caller]
fn assert_crashes(api: &Api, how: &str, cause: &str) {
    let error = api.error("rogue", &json!(how));
    assert_eq!(error["kind"], "crashed", "{how}: {error}");
    assert_says(&format!("{how}: {}", error["message"]), &["broke the protocol", cause]);
}

#[test]
fn a_bad_frame_or_descriptor_ends_that_instance_alone() {
    let user = User::new();
    let (_dev, api, agent) = serve(&user);
    let descriptors = || std::fs::read_dir(format!("/proc/{agent}/fd")).unwrap().count();
    let bystander = api.output("bystander", &json!(0));
    let well = api.run("rogue", &json!("well"));
    assert_eq!(well["blobs"], json!(["/0", "/1", "/2"]), "{:.500}", well["error"].to_string());
    let stored = || api.metric("store_bytes", &[]);
    let kept = stored();
    // A few come with an instance whose limit is lowered, but fewer than one for each offence.
    let (most, cap) = (descriptors() + OFFENCES.len() / 2, MemoryCap::above_peak(agent, 64));

    let goes_on = |_| {
        assert_eq!(api.output("bystander", &json!(0)), bystander);
        std::thread::sleep(std::time::Duration::from_millis(5));
    };
    under_load(1, goes_on, || {
        for (how, cause) in OFFENCES {
            assert_crashes(&api, how, cause);
            cap.assert_held(how);
        }
    });
    assert_eq!(api.output("rogue", &json!("huge buffers")), json!([0, 0, 0, 0]));
    let is_tidy = || descriptors() <= most && stored() <= kept && user.instances().len() == 2;
    eventually("descriptors, buffers and processes to go", || is_tidy().then_some(()));
}

#[test]
fn an_instance_cannot_send_more_than_its_memory() {
    if let Err(why) = levada_runtime::process_cgroups() {
        return levada_rig::skip(&why);
    }
    let user = User::new();
    let (_dev, api, agent) = serve(&user);
    let cap = MemoryCap::above_peak(agent, 64);
    assert_crashes(&api, "flood", "where 134217728 may come");
    cap.assert_held("the flood");
}
