//! Views follow the cluster, and their redraws take nothing from the user.

use serde_json::json;

use super::meddler::{Loss, Meddler};
use super::{assert_no_faults, logged_in, open_run, start, visit};
use crate::harness::{Cluster, Finish, eventually};
use crate::watching::id_of;

const TICKER: &str = "functions: {tick: {handler: main.tick}}\nsteps: [{call: tick}]";
/// It prints until the file `go` is there, and then fails unless `mended` is too.
const TICKER_PYTHON: &str = "
import itertools, os, time
def tick():
    for n in itertools.count():
        print('tick', n, flush=True)
        if os.path.exists('../go'): break
        time.sleep(0.05 if n > 60 else 0)
    assert os.path.exists('../mended')
    return 'ticked'
";

#[test]
fn views_follow_changes_outlive_failed_requests_and_keep_clicks_selections_and_scroll() {
    let cluster = Cluster::start(1, "", "");
    let (user, api) = (&cluster.user, cluster.agent(0));
    let meddler = Meddler::start(&api.url);
    let Some(browser) = logged_in(user, &meddler.url) else { return };
    browser.sees("main", &["None is deployed yet"]);

    visit(&browser, "workflows/ticker");
    browser.sees("main", &["is not deployed"]);
    cluster.deploy("ticker", TICKER, TICKER_PYTHON);
    browser.sees("svg", &["tick"]);
    assert!(!browser.sees("main", &["No runs"]).contains("is not deployed"));

    let run = start(&api, "ticker", &json!({"note": "kept"}));
    meddler.lose(Loss::Request, "/input");
    open_run(&browser, &run);
    browser.sees("#input-value", &["does not answer"]);
    browser.sees(".timeline", &["tick", "running"]);
    meddler.mend();
    browser.sees("#input-value", &["kept"]);

    // The log and the step's time change at each redraw.
    browser.sees("[role=log]", &["tick 60"]);
    browser.evaluate("(document.querySelector('[role=log]').scrollTop = 40)");
    browser
        .evaluate("getSelection().selectAllChildren(document.querySelector('.timeline button'))");
    let [lines, row] = [".logs", ".timeline"].map(|part| browser.text(part));
    let redrawn = || browser.text(".logs") != lines && browser.text(".timeline") != row;
    eventually("a redraw", || redrawn().then_some(()));
    assert_eq!(browser.evaluate("document.querySelector('[role=log]').scrollTop"), 40);
    assert_eq!(browser.evaluate("getSelection().toString()"), "tick");
    browser.evaluate("document.querySelector('.timeline').scrollIntoView()");
    browser.hold("tick");
    let row = browser.text(".timeline");
    eventually("a redraw", || (browser.text(".timeline") != row).then_some(()));
    browser.release();

    browser.sees("dialog .badge", &["running"]);
    user.write("go", "");
    browser.sees("dialog .badge", &["failed"]);
    browser.sees("dialog .error", &["Traceback"]);
    browser.click("Close");
    browser.sees("h1", &["failed"]);

    meddler.lose(Loss::Request, "GET /v1/runs/");
    user.write("mended", "");
    cluster.levada("redrive").arg(id_of(&run)).ends_with(0);
    browser.sees("main", &["This is how it was at", "Step “tick” failed"]);
    meddler.mend();
    browser.sees("#output-value", &["ticked"]);
    browser.sees(".timeline", &["tick (redrive 1)"]);
    browser.sees("[role=log]", &["tick (redrive 1) tick 0"]);
    browser.counts(".error, .notice.bad", 0);
    assert_no_faults(&browser);
}
