//! A workflow's graph.

use serde_json::{Value, json};

use super::{assert_no_faults, logged_in, open_run, visit};
use crate::harness::{Api, Browser, Cluster, User, eventually};

/// Whether a box with this text is in the part of the canvas that shows.
fn is_in_sight(browser: &Browser, text: &str) {
    browser.wait_until(&format!(
        "[...document.querySelectorAll('.box')].filter(it => it.textContent.includes('{text}')).some(it => {{
            const [box, canvas] = [it, it.closest('.canvas')].map(it => it.getBoundingClientRect());
            return box.top >= canvas.top && box.bottom <= canvas.bottom && box.left >= canvas.left && box.right <= canvas.right;
        }})"
    ));
}

fn functions(count: usize) -> String {
    let function = |n| format!("  f{n}: {{handler: main.f, max_instances: 1}}\n");
    format!("functions:\n{}", String::from_iter((0..count).map(function)))
}

#[test]
fn large_graphs_fold_truthfully_open_at_their_input_and_can_be_searched() {
    let user = User::new();
    let deploy = |name, steps: String| {
        let yaml = format!("durability: run\n{}steps:\n{steps}", functions(8));
        user.workflow(name, &yaml, "def f(): return 'x' * 500");
    };
    let parallel = |steps: &mut dyn Iterator<Item = String>| {
        format!("  - parallel:\n{}", String::from_iter(steps.map(|it| format!("      - {it}\n"))))
    };
    let layered = |n: usize| {
        let needs =
            n.checked_sub(250).map(|above| format!("s{above}, s{}", n / 250 * 250 - 1 - n % 7));
        format!("{{id: s{n}, call: f{}, needs: [{}]}}", n / 125, needs.unwrap_or_default())
    };
    deploy("wide", parallel(&mut (0..1000).map(layered)) + "  - {wait: '<b>bold', timeout: 1ms}");
    let reader = |n| format!("  - {{id: s{n}, call: f{}, with: {{x: '${{ input }}'}}}}\n", n % 2);
    deploy("long", (0..1000).map(reader).collect());
    let tangled = |n: usize| {
        let needs = Vec::from_iter(
            [2, 3].iter().filter_map(|back| Some(format!("s{}", n.checked_sub(*back)?))),
        );
        format!("{{id: s{n}, call: f0, needs: [{}]}}", needs.join(", "))
    };
    deploy("tangled", parallel(&mut (0..400).map(tangled)));
    let chained = |(side, n): (&str, usize)| {
        let needs = n.checked_sub(1).map(|before| format!("{side}{before}"));
        format!("{{id: {side}{n}, call: f0, needs: [{}]}}", needs.unwrap_or_default())
    };
    let sides = ["east", "west"].into_iter().flat_map(|side| (0..25).map(move |n| (side, n)));
    deploy("apart", parallel(&mut sides.map(chained)));
    let named =
        |n| format!("{{id: load_the_customers_of_region_{n}_into_the_warehouse, call: f0}}");
    deploy("tall", parallel(&mut (0..36).map(named)));
    let (_dev, api) = user.dev("wide long tangled apart tall --nodes 2");
    let run = api.run("wide", &json!({}));
    let Some(browser) = logged_in(&user, &api.url) else { return };

    browser.click("long");
    browser.sees("svg", &["call × 1000"]);
    visit(&browser, "workflows/tangled");
    browser.sees(".graph", &["may join only some"]);
    visit(&browser, "workflows/apart");
    browser.sees("svg", &["east0 … east24", "west0 … west24"]);
    assert_eq!([browser.count(".box"), browser.count(".edge")], [5, 5]);
    visit(&browser, "workflows/tall");
    is_in_sight(&browser, "region_17_into_the_warehouse");
    is_in_sight(&browser, "input");
    browser.photograph("tall-graph");
    browser.fill_in("find-box", "region_35");
    is_in_sight(&browser, "load_the_customers_of_region_35_into_the_warehouse");

    visit(&browser, "workflows/wide");
    browser.sees(".graph", &["f0 × 125", "similar ones share a box"]);
    assert!(browser.count(".box").as_u64().unwrap() < 40);
    browser.photograph("large-graph");
    browser.fill_in("find-box", "s876");
    browser.sees(".legend", &["1 found"]);
    browser.evaluate("document.querySelector('.found').focus()");
    browser.press(Browser::ENTER);
    browser.sees("dialog tbody", &["s876", "f7"]);
    assert_eq!(browser.count("dialog tbody tr"), 1);

    open_run(&browser, &run);
    browser.sees(".timeline", &["f7 × 125", "<b>bold"]);
    assert_eq!(browser.count(".timeline tbody tr"), 9);
    browser.click("Dark");
    browser.photograph("large-run");
    browser.fill_in("find-step", "S999");
    browser.sees("#steps", &["1 of 1,001 steps match"]);
    browser.click("s999");
    browser.sees("dialog", &["s999", "succeeded"]);
    assert_no_faults(&browser);
}

fn bytes_between(api: &Api, workflow: &str, [from, to]: [&str; 2]) -> Value {
    let graph = api.get(&format!("/v1/workflows/{workflow}/graph")).json(200);
    let name = |index: &Value| &graph["steps"][index.as_u64().unwrap() as usize]["step"];
    let mut edges = graph["edges"].as_array().unwrap().iter();
    edges.find(|edge| name(&edge["from"]) == from && name(&edge["to"]) == to).unwrap()["bytes"]
        .clone()
}

#[test]
fn an_edge_has_the_size_of_this_versions_values_through_restarts_and_on_a_draining_node() {
    let mut cluster = Cluster::start(2, "", "");
    let yaml = "
functions: {make: {handler: main.make}, take: {handler: main.take}}
steps: [{call: make}, {call: take, with: {data: '${ make }'}}]
";
    let python = |kib| format!("def make(): return bytes({kib} << 10)\ndef take(data): pass");
    let run_on_each = |cluster: &Cluster| {
        (0..6).for_each(|n| _ = cluster.agent(n % 2).output("pass", &json!({})));
    };
    let kib = |cluster: &Cluster| {
        let bytes = || bytes_between(&cluster.agent(0), "pass", ["make", "take"]).as_u64();
        eventually("a size", bytes) >> 10
    };
    cluster.deploy("pass", yaml, &python(3000));
    run_on_each(&cluster);
    assert_eq!(kib(&cluster), 3000);
    cluster.deploy("pass", yaml, &python(512));
    run_on_each(&cluster);
    assert_eq!(kib(&cluster), 512);
    for number in 0..2 {
        cluster.agents[number] = None;
        cluster.start_agent(number, "");
        cluster.wait_for_status(number, "up");
        run_on_each(&cluster);
        assert_eq!(kib(&cluster), 512);
    }

    cluster.api().post("/v1/nodes/n0/drain", &json!({}));
    eventually("the drain", || (cluster.agent(0).get("/readyz").status == 503).then_some(()));
    let Some(browser) = logged_in(&cluster.user, &cluster.agent(0).url) else { return };
    browser.click("pass");
    browser.sees("svg", &["make", "512 KiB", "take"]);
    assert_no_faults(&browser);
}
