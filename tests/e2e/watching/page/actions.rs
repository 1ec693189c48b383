//! No click, however doubled or repeated, acts twice.

use serde_json::json;

use super::meddler::{Loss, Meddler};
use super::{assert_no_faults, logged_in, now_of, open_run, runs_of, start, visit};
use crate::harness::{User, eventually};
use crate::watching::id_of;

/// It waits for two signals. Its `finally` takes until the file `go` is there.
const HELD: &str = "
functions: {tidy: {handler: main.tidy}}
steps:
  - try: [{id: first, wait: approval}, {id: second, wait: approval}]
    finally: [{call: tidy}]
";
const HELD_PYTHON: &str = "
import os, time
def tidy():
    while not os.path.exists('../go'): time.sleep(0.02)
";

#[test]
fn a_cancel_asks_first_shows_that_it_is_slow_and_disturbs_no_other_view() {
    let user = User::new();
    user.workflow("held", HELD, HELD_PYTHON);
    let (_dev, api) = user.dev("held");
    let Some(browser) = logged_in(&user, &api.url) else { return };
    let run = start(&api, "held", &json!({}));
    open_run(&browser, &run);
    let places = "[...document.querySelectorAll('h1 + .controls button')].map(it => [it.textContent, it.offsetLeft])";
    let while_running = browser.evaluate(places);
    browser.double_click("Cancel");
    browser.sees("dialog", &["Cancel this run of held?"]);
    // Nor does the second click act if the dialog has put its button under the pointer.
    let second = "new MouseEvent('click', {detail: 2, bubbles: true, cancelable: true})";
    browser.evaluate(&format!("document.querySelector('dialog .primary').dispatchEvent({second})"));
    assert_eq!(browser.count("dialog .primary:enabled"), 1);
    browser.photograph("cancel");
    assert_eq!(now_of(&api, &run)["status"], "running");

    browser.double_click("Cancel the run");
    browser.sees("dialog", &["Waiting for the run to stop"]);
    browser.click("Close");
    browser.sees("h1", &["cancelling"]);
    browser.click("Workflows");
    browser.click("Start a run");
    browser.fill_in("input", "[1]");
    user.write("go", "");
    browser.sees("#announcements", &[&format!("Cancelled run {}", id_of(&run))]);
    assert_eq!(browser.evaluate("document.querySelector('dialog[open] textarea').value"), "[1]");

    open_run(&browser, &run);
    browser.sees("h1", &["cancelled"]);
    assert_eq!(browser.evaluate(places), while_running);
    assert_eq!(now_of(&api, &run)["redrives"], 0);
    assert_no_faults(&browser);
}

#[test]
fn an_action_that_is_repeated_after_a_lost_answer_is_done_once() {
    let user = User::new();
    user.workflow("held", HELD, HELD_PYTHON);
    user.workflow("doomed", "steps: [{fail: always}]", "");
    let (_dev, api) = user.dev("held doomed");
    let meddler = Meddler::start(&api.url);
    let Some(browser) = logged_in(&user, &meddler.url) else { return };
    let lose = |request: &'static str, button: &str| {
        meddler.lose(Loss::Answer, request);
        browser.click(button);
        browser.sees("dialog [role=alert]", &["does not answer", "may have worked"]);
        meddler.mend();
    };

    // Even a reload between the two tries changes nothing.
    visit(&browser, "workflows/held");
    browser.click("Start a run");
    lose("POST /v1/workflows/held/runs", "Start");
    browser.photograph("lost-answer");
    browser.reload();
    browser.click("Start a run");
    browser.sees("dialog", &["has had no clear answer"]);
    browser.click("Start");
    browser.sees(".waiting", &["first"]);
    let [run] = &runs_of(&api, "held")[..] else { panic!("it did not start once") };

    browser.click("Send the signal");
    lose("/signals/", "Send");
    browser.click("Send");
    browser.sees("#announcements", &["Sent “approval”"]);
    browser.sees(".waiting", &["second"]);

    browser.click("Run again");
    lose("/rerun", "Start a new run");
    browser.click("Start a new run");
    browser.sees(".waiting", &["first"]);
    assert_eq!(runs_of(&api, "held").len(), 2);
    assert_eq!(now_of(&api, run)["waiting_for"][0]["step"], "second");

    // With another input, the second try says what became of the first.
    visit(&browser, "workflows/doomed");
    browser.click("Start a run");
    lose("POST /v1/workflows/doomed/runs", "Start");
    browser.fill_in("input", "[2]");
    browser.click("Start");
    browser.sees("dialog [role=alert]", &["did work, so this one did nothing"]);
    let [run] = &runs_of(&api, "doomed")[..] else { panic!("it did not start once") };

    open_run(&browser, run);
    browser.click("Redrive");
    browser.sees("#kept", &["Nothing is kept"]);
    lose("/redrive?redrives=0", "Redrive the run");
    eventually("its second failure", || (now_of(&api, run)["status"] == "failed").then_some(()));
    browser.click("Redrive the run");
    browser.sees("#announcements", &["had been redriven already"]);
    assert_eq!(now_of(&api, run)["redrives"], 1);
    assert_no_faults(&browser);
}

#[test]
fn runs_are_found_by_time_and_only_the_ticked_ones_are_cancelled_and_redriven() {
    let user = User::new();
    user.workflow("held", "steps: [{wait: approval}]", "");
    let (_dev, api) = user.dev("held");
    let runs = [(); 3].map(|()| start(&api, "held", &json!({})));
    let Some(browser) = logged_in(&user, &api.url) else { return };
    let states = || {
        runs.each_ref()
            .map(|run| now_of(&api, run))
            .map(|run| json!([run["ended_at"].is_null(), run["redrives"]]))
    };
    browser.click("Runs");
    browser.choose("age", "between");
    browser.set_time("until", "2001-01-01T00:00:00Z");
    browser.sees("main", &["No runs"]);
    browser.set_time("until", "2999-01-01T00:00:00Z");
    browser.counts("tbody tr", 3);
    browser.photograph("runs-between");
    browser.set_time("since", "2998-01-01T00:00:00Z");
    browser.sees("main", &["No runs"]);
    browser.choose("age", "in the last hour");
    browser.counts("tbody tr", 3);
    assert_eq!(browser.evaluate("location.hash"), "#/runs?since=1h");

    runs[..2].iter().for_each(|run| browser.tick(&format!("tick-{}", id_of(run))));
    browser.click("Cancel 2");
    browser.photograph("bulk");
    browser.double_click("Cancel them");
    browser.sees("#announcements", &["Cancelled 2 runs"]);
    assert_eq!(json!(states()), json!([[false, 0], [false, 0], [true, 0]]));
    browser.counts("tbody [data-status=cancelled]", 2);
    browser.tick("tick-all");
    browser.photograph("runs");
    browser.click("Redrive 2");
    browser.click("Redrive them");
    browser.sees("#announcements", &["Redrove 2 runs"]);
    assert_eq!(json!(states()), json!([[true, 1], [true, 1], [true, 0]]));
    assert_no_faults(&browser);
}
