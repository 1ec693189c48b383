//! A workflow's start form, versions and schedules.

use serde_json::json;

use super::meddler::{Loss, Meddler};
use super::{MARKUP, assert_no_faults, logged_in, now_of, runs_of};
use crate::harness::{Cluster, User, eventually};

#[test]
fn the_start_form_is_made_from_the_input_schema() {
    let user = User::new();
    let yaml = format!(
        "
input_schema:
  type: object
  required: [title, cover]
  properties:
    title: {{type: string, description: '{MARKUP}'}}
    copies: {{type: integer, minimum: 1, default: 3}}
    paper: {{enum: [plain, glossy]}}
    urgent: {{type: boolean}}
    tags: {{type: array, items: {{type: string}}}}
    cover: {{format: binary}}
    pages: {{type: array, items: {{format: binary}}}}
steps: [{{value: '${{ input }}'}}]
"
    );
    user.workflow("print", &yaml, "");
    ["cover.png", "one.txt"].iter().for_each(|name| user.write(name, name));
    let (_dev, api) = user.dev("print");
    let Some(browser) = logged_in(&user, &api.url) else { return };
    browser.click("Start a run");
    browser.sees("dialog", &[MARKUP, "copies (optional)"]);
    assert_eq!(browser.evaluate("document.getElementById('field-copies').value"), "3");
    browser.fill_in("field-title", "A \"big\" café");
    browser.choose("field-paper", "glossy");
    browser.choose("field-urgent", "false");
    browser.fill_in("field-cover", user.path("cover.png").to_str().unwrap());
    browser.fill_in("field-pages", user.path("one.txt").to_str().unwrap());
    for (field, text, problem) in [
        ("field-copies", "many", "“copies” must be a number"),
        ("field-copies", "0", "copies"),
        ("field-tags", "red", "“tags” must be JSON"),
    ] {
        browser.fill_in(field, text);
        browser.counts("dialog [role=alert]", 0);
        browser.click("Start");
        browser.sees("dialog [role=alert]", &[problem]);
    }
    browser.fill_in("field-tags", r#"["red"]"#);
    browser.fill_in("field-copies", "9007199254740993");
    browser.photograph("form");
    browser.click("Edit as JSON");
    browser.wait_until("document.getElementById('input')?.value.includes('\"paper\": \"glossy\"')");
    browser.click("Edit in a form");
    browser.click("Start");
    browser.sees("h1", &["succeeded"]);

    let [run] = &runs_of(&api, "print")[..] else { panic!("it did not start once") };
    let mut given = now_of(&api, run)["output"].take();
    assert_eq!(
        [&given["cover"]["size"], &given["pages"][0]["name"]],
        [&json!(9), &json!("one.txt")]
    );
    given.as_object_mut().unwrap().retain(|key, _| key != "cover" && key != "pages");
    let typed = json!({"title": "A \"big\" café", "copies": 9007199254740993_u64, "paper": "glossy", "urgent": false, "tags": ["red"]});
    assert_eq!(given, typed);
    assert_no_faults(&browser);
}

#[test]
fn a_workflow_is_rolled_back_once_and_its_schedule_is_paused_resumed_and_backfilled() {
    let cluster = Cluster::start(1, "", "");
    let api = cluster.agent(0);
    let active = || api.get("/v1/workflows/yearly/plan").json(200)["version"].take();
    let versions = [1, 2, 3].map(|number| {
        let yaml = format!("schedules: [{{cron: 0 0 1 6 *}}]\nsteps: [{{value: {number}}}]");
        cluster.deploy("yearly", &yaml, "");
        active()
    });
    let meddler = Meddler::start(&api.url);
    let Some(browser) = logged_in(&cluster.user, &meddler.url) else { return };
    browser.click("yearly");
    browser.sees("#versions", &versions.each_ref().map(|version| version.as_str().unwrap()));
    browser.click("Roll back to this");
    browser.photograph("rollback");
    meddler.lose(Loss::Answer, "/rollback");
    browser.click("Roll back");
    browser.sees("dialog [role=alert]", &["may have worked"]);
    meddler.mend();
    eventually("the rollback", || (active() == versions[1]).then_some(()));
    browser.click("Roll back");
    browser.sees("#announcements", &["is active"]);
    assert_eq!(active(), versions[1]);
    browser.sees("#versions tbody tr", &[versions[1].as_str().unwrap(), "active"]);
    browser.photograph("versions");

    let is_paused = || api.get("/v1/schedules").json(200)["schedules"][0]["paused"] == true;
    browser.click("Schedules");
    browser.sees("h1", &["Schedules"]);
    browser.sees("table", &["yearly", "0 0 1 6 *", "none yet"]);
    browser.click("Pause");
    browser.click("Pause them");
    browser.sees("table .badge", &["paused"]);
    assert!(is_paused());
    browser.click("Resume");
    browser.click("Resume them");
    browser.counts("[data-status=paused]", 0);
    assert!(!is_paused());

    let backfill = |from: &str, preview: &[&str]| {
        browser.click("Backfill");
        browser.set_time("from", from);
        browser.set_time("to", "2023-12-31T00:00:00Z");
        browser.sees("#firings", preview);
        browser.sees("dialog .warn", &["may have had a run already"]);
        browser.photograph("backfill");
        browser.click("Start them");
        browser.counts("dialog", 0);
    };
    let has_runs =
        |count| eventually("the runs", || (runs_of(&api, "yearly").len() == count).then_some(()));
    backfill("2022-01-01T00:00:00Z", &["2 runs to start"]);
    has_runs(2);
    backfill("2021-01-01T00:00:00Z", &["1 run to start", "has a run already"]);
    has_runs(3);
    browser.photograph("schedules");
    browser.click("Workflows");
    browser.counts(".marks [data-status=succeeded]", 3);
    browser.photograph("workflows");
    assert_no_faults(&browser);
}
