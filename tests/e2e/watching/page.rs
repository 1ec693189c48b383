use serde_json::json;

use super::{id_of, shop};
use crate::harness::{Browser, Finish, TOKEN, User, eventually, repository};

const MARKUP: &str = "<img src=x onerror=alert(1)><b>bold</b>";

pub(super) fn logged_in(user: &User, url: &str) -> Option<Browser> {
    let browser = Browser::start(user)?;
    browser.go(&format!("{url}/#token={TOKEN}"));
    browser.sees("h1", &["Workflows"]);
    assert_eq!(browser.evaluate("location.hash"), "#/workflows");
    Some(browser)
}

#[test]
fn a_user_logs_in_starts_a_run_watches_it_fail_and_redrives_it() {
    let cluster = shop("");
    let Some(browser) = Browser::start(&cluster.user) else { return };
    browser.go(&cluster.api().url);
    browser.fill_in("token", &format!("wrong{}", Browser::ENTER));
    browser.sees("form", &["does not know that token"]);
    browser.photograph("login");
    browser.fill_in("token", &format!("{TOKEN}{}", Browser::ENTER));
    browser.sees("main", &["Start a run"]);
    browser.photograph("workflows");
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
    cluster.user.write("go", "");
    browser.sees("h1", &["failed"]);
    browser.sees(".error", &["Step “last” failed", &format!("ValueError: {MARKUP}"), "Traceback"]);
    browser.photograph("failed");

    let focused = || browser.evaluate("document.activeElement.textContent");
    let reached = (0..30).any(|_| {
        browser.press(Browser::TAB);
        focused() == "last"
    });
    assert!(reached, "the keyboard cannot reach the failed step");
    browser.press(Browser::ENTER);
    browser.sees("dialog", &["Peak memory", &format!("ValueError: {MARKUP}")]);
    browser.sees("dialog [role=log]", &[MARKUP]);
    assert_eq!(browser.count(":is(main, dialog) :is(img, b:not(.critical))"), 0);
    browser.photograph("step");
    browser.press(Browser::ESCAPE);
    eventually("the focus to return", || (focused() == "last").then_some(()));

    cluster.user.write("mended", "");
    browser.click("Redrive");
    browser.sees("#output", &[&(u64::MAX / 2).to_string(), MARKUP]);
    browser.sees(".timeline", &["last (redrive 1)"]);
    browser.sees("[role=log]", &["last (redrive 1) no line end"]);

    std::fs::remove_file(cluster.user.path("go")).unwrap();
    let run = cluster.agent(2).post("/v1/workflows/shop/runs", &json!({"wait": true})).json(202);
    browser.click("Runs");
    browser.sees("table", &["succeeded", "running"]);
    browser.photograph("runs");
    browser.click(id_of(&run));
    browser.click("Cancel");
    browser.sees("h1", &["cancelled"]);

    browser.click("shop");
    browser.sees("svg", &["slower", "MiB"]);
    browser.photograph("workflow");
    let hues = "new Set([...document.querySelectorAll('.tinted .frame')].map(it => getComputedStyle(it).fill)).size";
    assert_eq!(browser.evaluate(hues), cluster.agents_at_work("shop").len());
    browser.click("Nodes");
    browser.sees("main", &["n0", "n2", "Asked", "Reclaimed", "MiB"]);
    let background = || browser.evaluate("getComputedStyle(document.body).backgroundColor");
    let light = background();
    browser.click("Dark");
    assert_ne!(background(), light);
    browser.photograph("nodes");
    browser.click("Log out");
    browser.sees("h1", &["Log in"]);
    assert_eq!(browser.faults(), [] as [serde_json::Value; 0]);
}

#[test]
fn files_go_in_and_the_example_shows_its_timeline() {
    let user = User::new();
    user.copy_in(&repository().join("examples/wordcount"), "wordcount");
    let (_dev, api) = user.dev("wordcount --nodes 3");
    let Some(browser) = logged_in(&user, &api.url) else { return };
    let texts = std::fs::read_dir(user.path("wordcount/texts")).unwrap().flatten();
    let texts = Vec::from_iter(texts.map(|text| text.path().display().to_string()));
    browser.click("Start a run");
    browser.fill_in("files", &texts.join("\n"));
    browser.fill_in("field", "books");
    browser.click("Start");
    let counted = user.levada("invoke wordcount --file books=wordcount/texts").json();
    browser.sees("#output", &[&format!("\"words\": {}", counted["words"])]);
    browser.sees(".timeline", &["count[1]", "merge"]);
    browser.photograph("wordcount");
}

#[test]
fn a_thousand_steps_fold_into_few_boxes_and_rows() {
    let user = User::new();
    let step = |n: usize| {
        let needs = if n < 250 {
            String::new()
        } else {
            format!("s{}, s{}", n - 250, n / 250 * 250 - 1 - n % 7)
        };
        format!("      - {{id: s{n}, call: f{}, needs: [{needs}]}}\n", n / 125)
    };
    let functions = String::from_iter(
        (0..8).map(|n| format!("  f{n}: {{handler: main.f, max_instances: 1}}\n")),
    );
    let steps = String::from_iter((0..1000).map(step));
    let wait = format!("  - {{wait: '{}', timeout: 1ms}}", "<b>bold");
    let yaml =
        format!("durability: run\nfunctions:\n{functions}steps:\n  - parallel:\n{steps}{wait}");
    user.workflow("wide", &yaml, "def f(): return 'x' * 500");
    let chain =
        String::from_iter((0..1000).map(|n| format!("  - {{id: s{n}, call: f{}}}\n", n % 2)));
    user.workflow("long", &format!("functions:\n{functions}steps:\n{chain}"), "def f(): pass");
    let (_dev, api) = user.dev("wide long --nodes 2");
    let run = api.run("wide", &json!({}));
    let Some(browser) = logged_in(&user, &api.url) else { return };
    browser.click("long");
    browser.sees("svg", &["call × 1000"]);
    browser.click("Workflows");
    browser.click("wide");
    browser.sees("svg", &["f0 × 125", "f7 × 125"]);
    assert_eq!(browser.count(".box"), 11);
    browser.photograph("large-graph");
    browser.click(id_of(&run));
    browser.sees(".timeline", &["f7 × 125", "<b>bold"]);
    assert_eq!(browser.count(".timeline tbody tr"), 9);
    browser.click("Dark");
    browser.photograph("large-run");
    browser.click("f7 × 125");
    browser.click("s999");
    browser.sees("dialog", &["s999", "succeeded"]);
    assert_eq!(browser.faults(), [] as [serde_json::Value; 0]);
}
