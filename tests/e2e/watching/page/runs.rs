//! Finding out what became of a run, and mending it.

use serde_json::json;

use super::{MARKUP, assert_no_faults, logged_in, now_of, open_run, runs_of, start};
use crate::harness::{Browser, Finish, TOKEN, User, eventually, repository};
use crate::watching::{id_of, shop};

#[test]
fn a_user_logs_in_starts_a_run_watches_it_fail_and_redrives_it() {
    let cluster = shop("");
    let Some(browser) = Browser::start(&cluster.user) else { return };
    browser.go(&cluster.api().url);
    browser.fill_in("token", &format!("wrong{}", Browser::ENTER));
    browser.sees("form", &["does not know that token"]);
    browser.photograph("login");
    browser.fill_in("token", &format!("{TOKEN}{}", Browser::ENTER));
    browser.click("Start a run");
    browser.fill_in("input", "{oops");
    browser.click("Start");
    browser.sees("dialog [role=alert]", &["JSON"]);
    browser.photograph("start");
    let wish = json!({"wait": true, "say": MARKUP, "fail": MARKUP, "give": [u64::MAX / 2, MARKUP]});
    browser.fill_in("input", &wish.to_string());
    browser.click("Start");
    browser.sees("h1", &["shop", "running"]);
    browser.sees("[role=log]", &["loaded", MARKUP]);
    browser.sees("#input-value", &[&(u64::MAX / 2).to_string(), MARKUP]);
    cluster.user.write("go", "");
    browser.sees("h1", &["failed"]);
    browser.sees(".error", &["Step “last” failed", &format!("ValueError: {MARKUP}"), "Traceback"]);

    let focused = || browser.evaluate("document.activeElement.textContent");
    let reached = (0..40).any(|_| {
        browser.press(Browser::TAB);
        focused() == "last"
    });
    assert!(reached, "the keyboard cannot reach the failed step");
    browser.press(Browser::ENTER);
    browser.sees("dialog", &["Peak memory", &format!("ValueError: {MARKUP}")]);
    browser.sees("#arguments-value", &["wish", MARKUP]);
    browser.sees("dialog [role=log]", &[MARKUP]);
    assert_eq!(browser.count("main :is(img, b:not(.critical))"), 0);
    browser.press(Browser::ESCAPE);
    eventually("the focus to return", || (focused() == "last").then_some(()));

    // An attempt that was retried has its trace, and only its own lines.
    browser.click("quick");
    browser.sees("dialog .error", &["AssertionError", "Traceback"]);
    assert!(!browser.sees("dialog [role=log]", &["attempt 1"]).contains("attempt 2"));
    browser.click("Close");

    cluster.user.write("mended", "");
    browser.click("Redrive");
    browser.sees("#kept", &["Kept: 5 calls", "slower"]);
    browser.click("Redrive the run");
    browser.sees("#output-value", &[&(u64::MAX / 2).to_string(), MARKUP]);
    browser.sees("[role=log]", &["last (redrive 1) no line end"]);
    browser.photograph("run");
    for (step, lines) in [("last (redrive 1)", 2), ("last", 1)] {
        browser.click(step);
        browser.sees("dialog [role=log]", &[MARKUP]);
        assert_eq!(browser.count("dialog [role=log] div"), lines);
        browser.click("Close");
    }

    cluster.agent(2).output("shop", &json!({}));
    browser.click("shop");
    browser.counts(".runs [data-status=succeeded]", 2);
    browser.sees("svg", &["slower", "1.0 MiB"]);
    browser.sees("#versions", &["active"]);
    browser.counts("#announcements p", 0);
    browser.photograph("workflow");
    let colours = |selector: &str| {
        browser.evaluate(&format!(
            "Object.fromEntries([...document.querySelectorAll('{selector} .node-name')]
                .map(it => [it.textContent, getComputedStyle(it, '::before').backgroundColor]))"
        ))
    };
    let in_graph = colours(".graph");
    let tints = "new Set([...document.querySelectorAll('.tinted .frame')].map(it => getComputedStyle(it).fill)).size";
    assert_eq!(browser.evaluate(tints), cluster.agents_at_work("shop").len());
    browser.click("Nodes");
    browser.sees("main", &["n0", "n2", "Asked", "Reclaimed", "MiB"]);
    let of_nodes = colours(".cards");
    for node in cluster.agents_at_work("shop") {
        assert_eq!(in_graph[&node].as_str().unwrap(), of_nodes[&node]);
    }
    let background = || browser.evaluate("getComputedStyle(document.body).backgroundColor");
    let light = background();
    browser.click("Dark");
    eventually("the dark theme", || (background() != light).then_some(()));
    browser.photograph("nodes");
    assert_no_faults(&browser);
}

#[test]
fn one_bad_item_of_many_is_found_and_only_it_runs_again_on_the_mended_version() {
    let user = User::new();
    let yaml = "
functions: {names: {handler: main.names}, load: {handler: main.load}}
steps:
  - call: names
  - id: loaded
    foreach: ${ names }
    as: name
    concurrency: 1
    steps: [{call: load, with: {name: '${ name }'}}]
output: ${ size(loaded) }
";
    let python = "
def names(): return [f'day-{n}.csv' for n in range(300)]
def load(name):
    open('../calls', 'a').write(name + ' ')
    if name == 'day-217.csv': raise KeyError('no column `price`')
";
    user.workflow("nightly", yaml, python);
    let (mut dev, api) = user.dev("nightly");
    let run = api.run("nightly", &json!({"month": "March"}));
    let Some(browser) = logged_in(&user, &api.url) else { return };
    open_run(&browser, &run);
    browser.sees(".error", &["Step “load[217]” failed", "no column `price`"]);
    browser.sees(".timeline", &["load × 218", "1 failed"]);
    browser.sees("#input-value", &["March"]);
    browser.photograph("failed");
    browser.fill_in("find-step", "KEYERROR");
    browser.sees("#steps", &["1 of 219 steps match", "load[217]"]);
    browser.click("See what it was given");
    browser.sees("#arguments-value", &["\"name\": \"day-217.csv\""]);
    browser.sees("dialog", &[&format!("--from {} --step 'load[217]'", id_of(&run))]);
    browser.photograph("step");
    browser.click("Close");

    user.workflow("nightly", yaml, &python.replace("day-217", "never"));
    let mended = dev.wait_for("Deployed nightly ");
    browser.click("Redrive");
    browser.tick("version-latest");
    browser.choose("from", "names");
    browser.sees("#dropped", &["218 calls", "load × 217"]);
    browser.choose("from", "no other step");
    browser.sees("#kept", &["Kept: 218 calls", "load × 217"]);
    browser.sees("dialog", &[&mended, "No finished call is repeated"]);
    browser.photograph("redrive");
    browser.click("Redrive the run");
    browser.sees("#output-value", &["300"]);
    browser.sees("main dl", &[&mended]);
    let calls = std::fs::read_to_string(user.path("calls")).unwrap();
    assert_eq!(calls.split_whitespace().count(), 301);
    assert_no_faults(&browser);
}

#[test]
fn a_waiting_order_is_approved_and_then_run_again() {
    let user = User::new();
    user.copy_in(&repository().join("examples/order"), "order");
    let (_dev, api) = user.dev("order");
    let run = start(&api, "order", &json!({"item": "kettle", "price": 250}));
    let Some(browser) = logged_in(&user, &api.url) else { return };
    browser.click("Runs");
    browser.sees("table", &["waiting for approval"]);
    browser.click(id_of(&run));
    browser.sees(".waiting", &["Waiting for approval until", "review"]);
    browser.photograph("waiting");
    browser.click("Send the signal");
    browser.fill_in("payload", r#"{"approved": true}"#);
    browser.photograph("signal");
    browser.click("Send");
    browser.sees("h1", &["succeeded"]);
    assert_eq!(now_of(&api, &run)["status"], "succeeded");
    assert_eq!(browser.count(".waiting"), 0);

    let input_of_newest = |count: usize| {
        let runs =
            eventually("a run", || Some(runs_of(&api, "order")).filter(|it| it.len() == count));
        browser.sees("main dl", &[id_of(&runs[0])]);
        user.levada("show --input").arg(id_of(&runs[0])).json()
    };
    browser.click("Run again");
    browser.photograph("rerun");
    browser.click("Start a new run");
    assert_eq!(input_of_newest(2), json!({"item": "kettle", "price": 250}));
    browser.click("Run again");
    browser.click("Edit the input first");
    browser.wait_until("document.getElementById('input')?.value.includes('kettle')");
    browser.fill_in("input", r#"{"item": "cup", "price": 5}"#);
    browser.click("Start");
    assert_eq!(input_of_newest(3)["item"], "cup");
    browser.click("order");
    browser.sees("svg", &["finally", "refund"]);
    browser.click("Fit");
    browser.photograph("order");
    assert_no_faults(&browser);
}
