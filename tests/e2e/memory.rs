//! Measuring, limiting and reclaiming memory. These also run on cgroup v2, by `cargo xtask test-vm`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use levada_rig::Containerd;
use serde_json::{Value, json};

use crate::harness::{Api, Daemon, Finish, User, assert_says, eventually};

const MIB: f64 = 1_048_576.0;

const PYTHON: &str = r#"
import levada, mmap, os, time

ballast = b"x" * (int(os.environ.get("BALLAST", 0)) << 20)
zeros = os.open("/dev/zero", os.O_RDONLY)

def use(mib, by="faults", hold=0):
    """Gives how many MiB it really got: an error is swallowed, as careless code would."""
    if not mib:
        return 0
    if mib > 50:
        print("jump", levada.context().call_id)
    with mmap.mmap(-1, mib << 20, flags=mmap.MAP_PRIVATE) as memory:
        try:
            if by == "calls":
                return os.readv(zeros, [memory]) >> 20
        except OSError:
            return -1
        for page in range(0, mib << 20, 4096):
            memory[page] = 1
        time.sleep(hold)
    return mib

def together(crowd, **how):
    """Waits until 18 calls are running, so that they all grow at once."""
    open(f"{crowd}/{os.getpid()}", "w").close()
    while len(os.listdir(crowd)) < 18:
        time.sleep(0.05)
    return use(**how)

def make(mib): return bytes([7]) * (mib << 20)
def size(data: memoryview): return len(data) >> 20 if data[0] == data[-1] == 7 else -1
"#;

fn one_call(name: &str, settings: &str) -> String {
    format!(
        "functions: {{{name}: {{handler: main.use, {settings}}}}}\nsteps: [{{call: {name}, with: '${{ input }}'}}]"
    )
}

/// `dev` with these agent options and workflows.
fn dev(user: &User, runtime: &str, config: &str, workflows: &[(&str, &str)]) -> (Daemon, Api) {
    user.write("agent.toml", config);
    workflows.iter().for_each(|(name, yaml)| user.workflow(name, yaml, PYTHON));
    let names: Vec<&str> = workflows.iter().map(|(name, _)| *name).collect();
    user.dev(&format!("--runtime {runtime} --config agent.toml {}", names.join(" ")))
}

fn is_root() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        levada_rig::skip("cgroups and probes need root");
    }
    is_root
}

/// The memory cgroups of the containers of the function with this name.
fn cgroups(mark: &str) -> Vec<PathBuf> {
    let cgroup = |process: std::fs::DirEntry| {
        let lines = std::fs::read_to_string(process.path().join("cgroup")).ok();
        let lines = lines.filter(|lines| lines.contains(mark))?;
        let v1 = lines.lines().find_map(|line| line.split_once(":memory:"));
        Some(PathBuf::from(match v1 {
            Some((_, path)) => format!("/sys/fs/cgroup/memory{path}"),
            None => format!("/sys/fs/cgroup{}", lines.trim().strip_prefix("0::")?),
        }))
    };
    let all: BTreeSet<_> =
        std::fs::read_dir("/proc").unwrap().flatten().filter_map(cgroup).collect();
    all.into_iter().collect()
}

/// From whichever of the v1 and v2 files is there. Infinite for `max`.
fn read_mib(cgroup: &std::path::Path, files: [&str; 2]) -> f64 {
    let text =
        files.iter().find_map(|file| std::fs::read_to_string(cgroup.join(file)).ok()).unwrap();
    text.trim().parse().unwrap_or(f64::INFINITY) / MIB
}

const LIMIT: [&str; 2] = ["memory.limit_in_bytes", "memory.high"];

fn new_mark() -> String {
    format!("mark{}", fastrand::u64(..))
}

#[test]
fn one_warm_container_reports_the_peak_of_each_call() {
    let Some(containerd) = Containerd::start() else { return };
    let (user, mark) = (User::with(&containerd), new_mark());
    let (_dev, api) = dev(&user, "containerd", "", &[("app", &one_call(&mark, "memory: 512Mi"))]);
    let peak = || api.metric("function_memory_peak_bytes", &["source=\"ebpf\""]) / MIB;
    api.output("app", &json!({"mib": 1}));
    let cgroup = cgroups(&mark).pop().unwrap();
    let usage = || read_mib(&cgroup, ["memory.usage_in_bytes", "memory.current"]);
    for mib in [200, 20, 80] {
        let input = json!({"mib": mib, "hold": 1});
        let kernels = std::thread::scope(|scope| {
            let run = scope.spawn(|| api.output("app", &input));
            let readings = std::iter::from_fn(|| (!run.is_finished()).then(usage));
            readings
                .inspect(|_| std::thread::sleep(std::time::Duration::from_millis(20)))
                .fold(0.0, f64::max)
        });
        println!("{mib} MiB: the probes saw {:.1}, and the cgroup's file {kernels:.1}", peak());
        assert!(kernels > f64::from(mib) && (peak() - kernels).abs() <= (kernels * 0.05).max(2.0));
    }
    // Gone again within milliseconds.
    api.output("app", &json!({"mib": 8}));
    assert!((6.0..11.0).contains(&(peak() - usage())), "{} over {}", peak(), usage());
    assert_eq!(api.metric("cold_starts_total", &[]), 1.0);
    eventually("the suggestion", || {
        user.levada("plan app").ends_with(0).0.contains("memory: 320Mi").then_some(())
    });
}

#[test]
fn without_probes_or_root_the_source_says_so() {
    if !is_root() {
        return;
    }
    for (user, config, source) in
        [(User::new(), "no_probes = true", "cgroup"), (User::not_root(), "", "procfs")]
    {
        let (_dev, api) = dev(&user, "process", config, &[("app", &one_call("use", ""))]);
        api.output("app", &json!({"mib": 80}));
        let peak =
            api.metric("function_memory_peak_bytes", &[&format!("source=\"{source}\"")]) / MIB;
        assert!((80.0..110.0).contains(&peak), "{source}: {peak}");
    }
    let doctor = "doctor --listen 127.0.0.1:0";
    assert_says(&User::not_root().levada(doctor).ends_with(0).0, &["read from procfs"]);
    assert_says(&User::new().levada(doctor).ends_with(0).0, &["memory is measured with eBPF"]);
}

#[test]
fn a_function_over_its_memory_fails_with_its_step_item_limit_and_peak() {
    let Some(containerd) = Containerd::start() else { return };
    let yaml = "functions: {use: {handler: main.use, memory: 128Mi, max_instances: 1}}
steps: [{foreach: '${ input }', as: mib, steps: [{call: use, with: {mib: '${ mib }'}}]}]";
    for runtime in ["process", "containerd"] {
        let user = User::with(&containerd);
        let (_dev, api) = dev(&user, runtime, "reclaim_after = 1", &[("app", yaml)]);
        api.output("app", &json!([1, 1]));
        eventually("a lowered limit", || {
            (api.metric("memory_reclaimed_bytes", &[]) > 0.0).then_some(())
        });
        let error = api.error("app", &json!([1, 200]));
        assert_eq!(
            [&error["kind"], &error["step"], &error["items"]],
            [&json!("out_of_memory"), &json!("use"), &json!([1])]
        );
        assert_says(error["message"].as_str().unwrap(), &["`memory` of 128 MiB", "reached 12"]);
        assert_eq!(api.output("app", &json!([100])), json!([100]));
    }
}

#[test]
fn ten_instances_give_back_most_of_their_memory_and_the_store_stops_spilling() {
    let Some(containerd) = Containerd::start() else { return };
    let (user, mark) = (User::with(&containerd), new_mark());
    let idle = one_call(&mark, "memory: 512Mi, min_instances: 10, env: {BALLAST: 25}");
    let pass = "functions: {make: {handler: main.make}, size: {handler: main.size}}
steps: [{call: make, with: {mib: 40}}, {call: size, with: {data: '${ make }'}}]";
    let config = "memory = '8Gi'\nstore_floor = '16Mi'";
    let (_dev, api) = dev(&user, "containerd", config, &[("idle", &idle), ("pass", pass)]);
    let moved = || {
        ["disk", "memory"].map(|path| {
            (api.metric("edge_bytes_total", &[&format!("path=\"{path}\"")]) / MIB).round()
        })
    };
    assert_eq!(api.output("pass", &json!({})), 40);
    assert_eq!(moved(), [40.0, 0.0]);

    eventually("ten instances", || (cgroups(&mark).len() == 10).then_some(()));
    (0..20).for_each(|_| _ = api.output("idle", &json!({"mib": 0})));
    let limits = || cgroups(&mark).iter().map(|cgroup| read_mib(cgroup, LIMIT)).sum::<f64>();
    let reclaimed = || api.metric("memory_reclaimed_bytes", &[]) / MIB;
    eventually("ten lowered limits", || {
        (limits() <= 5120.0 * 0.2 && reclaimed() == 5120.0 - limits()).then_some(())
    });
    println!("they gave back {:.1}%", reclaimed() / 51.2);
    assert_eq!(api.metric("store_quota_bytes", &[]) / MIB, 16.0 + reclaimed());
    assert_eq!(api.output("pass", &json!({})), 40);
    assert_eq!(moved(), [40.0, 40.0]);
    let planned =
        || api.get("/v1/nodes").json(200)["nodes"][0]["store_quota_bytes"].as_f64().unwrap() / MIB;
    eventually("the controller to know", || (planned() > 3000.0).then_some(()));
}

#[test]
fn reclaiming_can_be_turned_off() {
    if !is_root() {
        return;
    }
    let user = User::new();
    let (_dev, api) = dev(&user, "process", "reclaim_after = 0", &[("app", &one_call("use", ""))]);
    (0..50).for_each(|_| _ = api.output("app", &json!({"mib": 1})));
    std::thread::sleep(std::time::Duration::from_millis(1500));
    assert_eq!(api.metric("memory_reclaimed_bytes", &[]), 0.0);
}

/// `JUMPS=1000` gives the full count.
#[test]
fn calls_that_jump_past_a_lowered_limit_with_the_store_full_are_all_right() {
    let Some(containerd) = Containerd::start() else { return };
    let jumps = std::env::var("JUMPS").map_or(40, |count| count.parse().unwrap());
    let (user, mark) = (User::with(&containerd), new_mark());
    let app = one_call(&mark, "memory: 64Mi, max_instances: 1");
    // Its values wait in the store for a signal that never comes. Its instance is too small to reclaim from.
    let fill = "durability: none
functions: {make: {handler: main.make, max_instances: 1, memory: 48Mi}}
steps:
  - {id: values, foreach: '${ input }', as: n, steps: [{call: make, with: {mib: 4}}]}
  - wait: never
output: ${ values }";
    let (dev, api) = dev(
        &user,
        "containerd",
        "reclaim_after = 1\nstore_floor = '0'\nslots = 4",
        &[("app", &app), ("fill", fill)],
    );
    let mib = |name: &str, label: &[&str]| api.metric(name, label) / MIB;
    let room = || mib("store_quota_bytes", &[]) - mib("store_bytes", &["memory"]);
    let (mut made, mut spilled_mib) = (0, 0.0);
    for jump in 0..jumps {
        eventually("a lowered limit", || {
            (0..5).for_each(|_| _ = api.output("app", &json!({"mib": 0})));
            cgroups(&mark).first().filter(|cgroup| read_mib(cgroup, LIMIT) <= 48.0).map(drop)
        });
        // The quota may still be growing, so one run may not be enough.
        let mut fills = Vec::new();
        while room() >= 4.0 {
            let values = Value::from_iter(0..(room() / 4.0).ceil() as u32);
            let run = api.post("/v1/workflows/fill/runs", &values).json(202);
            fills.push(format!("/v1/runs/{}/cancel", run["id"].as_str().unwrap()));
            made += values.as_array().unwrap().len();
            let calls = || api.metric("step_duration_seconds_count", &["step=\"make\""]);
            eventually("its values", || (calls() == made as f64).then_some(()));
        }
        // With the interpreter, that is 90% of its memory.
        let input = json!({"mib": 54, "by": if jump % 2 == 0 { "faults" } else { "calls" }});
        assert_eq!(api.output("app", &input), 54, "jump {jump}");
        eventually("the store to spill", || (room() >= 0.0).then_some(()));
        spilled_mib += mib("store_bytes", &["disk"]);
        fills.iter().for_each(|cancel| _ = api.post(cancel, &json!({})).json(200));
        eventually("an empty store", || (mib("store_bytes", &[]) == 0.0).then_some(()));
    }
    let ran = || dev.log().matches("] jump ").count();
    eventually("the log", || (ran() >= jumps).then_some(()));
    println!("of {jumps} jumps, {} ran twice", ran() - jumps);
    assert!(spilled_mib > 0.0);
}

/// `JUMPS=1000` gives the full count.
#[test]
fn eighteen_calls_fit_where_seven_would_and_all_jump_together_within_the_node() {
    if !is_root() {
        return;
    }
    let rounds =
        std::env::var("JUMPS").map_or(1, |count| count.parse::<usize>().unwrap().div_ceil(18));
    let (user, mark) = (User::new(), new_mark());
    let yaml = format!(
        "functions: {{{mark}: {{handler: main.together, env: {{BALLAST: 29}}}}}}
steps: [{{foreach: '${{ input }}', as: how, steps: [{{call: {mark}, with: '${{ how }}'}}]}}]"
    );
    let (_dev, api) = dev(&user, "process", "memory = '2Gi'\nreclaim_after = 2", &[("app", &yaml)]);
    let open = user.path("open");
    std::fs::create_dir(&open).unwrap();
    (0..18).for_each(|n| user.write(&format!("open/{n}"), ""));
    let used_mib = || {
        let usage = |cgroup: PathBuf| {
            let files = ["memory.usage_in_bytes", "memory.current"];
            files.iter().find_map(|file| std::fs::read_to_string(cgroup.join(file)).ok())
        };
        cgroups(&mark)
            .into_iter()
            .filter_map(usage)
            .flat_map(|text| text.trim().parse::<f64>())
            .sum::<f64>()
            / MIB
    };
    let mut most_mib = 0.0;
    for round in 0..rounds {
        // Small calls make it forget the last round's peak.
        api.output("app", &json!(vec![json!({"crowd": open, "mib": 0}); 40]));
        let crowd = user.path(&format!("crowd{round}"));
        std::fs::create_dir(&crowd).unwrap();
        // With the ballast and the interpreter, that is 90% of its memory.
        let how = |n: usize| json!({"crowd": crowd, "mib": 195, "by": (["faults", "calls"][n % 2]), "hold": 0.1});
        let input = Value::from_iter((0..18).map(how));
        std::thread::scope(|scope| {
            let run = scope.spawn(|| api.output("app", &input));
            while !run.is_finished() {
                most_mib = used_mib().max(most_mib);
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
            assert_eq!(run.join().unwrap(), json!(vec![195; 18]), "round {round}");
        });
    }
    let [paused, repeated] =
        ["calls_paused_total", "calls_repeated_total"].map(|name| api.metric(name, &[]));
    println!(
        "of {} jumps, {paused} waited and {repeated} ran twice, in {most_mib:.0} MiB",
        rounds * 18
    );
    assert!(
        paused > 0.0 && (600.0..2048.0).contains(&most_mib),
        "{paused} waited, in {most_mib} MiB"
    );
}
