//! The web page, in Chromium.

mod access;
mod actions;
mod graphs;
mod live;
mod meddler;
mod outages;
mod runs;
mod values;
mod workflows;

use serde_json::Value;

use super::id_of;
use crate::harness::{Api, Browser, TOKEN, User};

const MARKUP: &str = "<img src=x onerror=alert(1)><b>bold</b>";

pub(super) fn logged_in(user: &User, url: &str) -> Option<Browser> {
    let browser = Browser::start(user)?;
    browser.go(&format!("{url}/#token={TOKEN}"));
    browser.sees("h1", &["Workflows"]);
    assert_eq!(browser.evaluate("location.hash"), "#/workflows");
    Some(browser)
}

/// Goes to a view as a link does, without loading the page again.
fn visit(browser: &Browser, place: &str) {
    browser.evaluate(&format!("location.hash = '#/{place}'"));
}

#[track_caller]
fn open_run(browser: &Browser, run: &Value) {
    visit(browser, &format!("runs/{}", id_of(run)));
    browser.sees("main dl", &[id_of(run)]);
}

fn start(api: &Api, workflow: &str, input: &Value) -> Value {
    api.post(&format!("/v1/workflows/{workflow}/runs"), input).json(202)
}

fn now_of(api: &Api, run: &Value) -> Value {
    api.get(&format!("/v1/runs/{}", id_of(run))).json(200)
}

/// Newest first.
fn runs_of(api: &Api, workflow: &str) -> Vec<Value> {
    let mut list = api.get(&format!("/v1/runs?workflow={workflow}")).json(200);
    serde_json::from_value(list["runs"].take()).unwrap()
}

#[track_caller]
fn assert_no_faults(browser: &Browser) {
    assert_eq!(browser.faults(), [] as [Value; 0]);
}
