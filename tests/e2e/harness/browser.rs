use base64::prelude::{BASE64_STANDARD, Engine};
use levada_rig::Port;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Api, Daemon, User, eventually, has_program};

const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";

/// Lists the controls that stick out of the window, and the page or dialog if it scrolls sideways.
const STICKING_OUT: &str = "[
    ...[document.documentElement, ...document.querySelectorAll('dialog')]
        .filter(it => it.scrollWidth > it.clientWidth),
    ...[...document.querySelectorAll('button, input, select, textarea')]
        .filter(it => it.getBoundingClientRect().right > innerWidth),
].map(it => it.outerHTML.slice(0, 100))";

/// Headless Chromium, through WebDriver.
pub struct Browser {
    session: Api,
    _driver: Daemon,
}

impl Browser {
    pub const TAB: &str = "\u{e004}";
    pub const ENTER: &str = "\u{e007}";
    pub const ESCAPE: &str = "\u{e00c}";

    /// It saves files in the user's folder `downloads`.
    pub fn start(user: &User) -> Option<Self> {
        Self::with_arguments(user, &[])
    }

    /// It accepts a certificate with this public key, given as DER.
    pub fn trusting(user: &User, public_key: &[u8]) -> Option<Self> {
        let pin = BASE64_STANDARD.encode(Sha256::digest(public_key));
        Self::with_arguments(user, &[&format!("--ignore-certificate-errors-spki-list={pin}")])
    }

    fn with_arguments(user: &User, more: &[&str]) -> Option<Self> {
        has_program("chromedriver").then_some(())?;
        // Given port 0, it takes one that is free for IPv6, and fails if IPv4's is in use.
        let port = Port::reserve();
        let flag = format!("--port={}", port.address.port());
        let mut driver = user.spawn(user.command("chromedriver").arg(flag));
        driver.wait_for("started successfully");
        let url = format!("http://{}/session", port.address);
        let mut args = vec![
            "--headless=new",
            "--window-size=1360,900",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            // It resolves no name, and so reaches nothing but the agent.
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*, EXCLUDE 10.0.0.*",
        ];
        args.extend(more);
        // Chromium's sandbox does not work for root.
        args.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let prefs = json!({
            "download.default_directory": user.path("downloads"),
            "profile.default_content_setting_values.automatic_downloads": 1,
        });
        let wanted = json!({"goog:chromeOptions": {"args": args, "prefs": prefs}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let made = Api::new(&url, "").post("", &json!({"capabilities": {"alwaysMatch": wanted}}));
        let id = made.json(200)["value"]["sessionId"].take();
        let session = Api::new(&format!("{url}/{}", id.as_str().unwrap()), "");
        Some(Self { session, _driver: driver })
    }

    #[track_caller]
    fn ask(&self, path: &str, body: Value) -> Value {
        self.session.post(path, &body).json(200)["value"].take()
    }

    pub fn go(&self, url: &str) {
        self.ask("/url", json!({"url": url}));
    }

    pub fn reload(&self) {
        self.ask("/refresh", json!({}));
    }

    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        self.ask("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    /// Waits until the expression is true.
    #[track_caller]
    pub fn wait_until(&self, expression: &str) {
        eventually(expression, || (self.evaluate(expression) == true).then_some(()));
    }

    fn find(&self, xpath: &str) -> Option<String> {
        let found = self.session.post("/element", &json!({"using": "xpath", "value": xpath}));
        Some(found.json(found.status)["value"][ELEMENT].as_str()?.to_owned())
    }

    /// Tries until the element is there and takes it.
    #[track_caller]
    fn act(&self, xpath: &str, action: &str, body: Value) {
        eventually(xpath, || {
            let path = format!("/element/{}/{action}", self.find(xpath)?);
            (self.session.post(&path, &body).status == 200).then_some(())
        });
    }

    /// The first enabled link or button with this text, in the dialog if one is open.
    fn control(text: &str) -> String {
        let is_it = format!("[self::a or self::button][.='{text}'][not(@disabled)]");
        format!("//dialog//*{is_it} | /html[not(//dialog)]//*{is_it}")
    }

    #[track_caller]
    pub fn click(&self, text: &str) {
        self.act(&Self::control(text), "click", json!({}));
    }

    /// Clicks a checkbox or a radio button.
    #[track_caller]
    pub fn tick(&self, id: &str) {
        self.act(&format!("//*[@id='{id}']"), "click", json!({}));
    }

    /// Picks the option of a menu that begins with this text.
    #[track_caller]
    pub fn choose(&self, id: &str, text: &str) {
        self.act(&format!("//*[@id='{id}']/option[starts-with(., '{text}')]"), "click", json!({}));
    }

    /// Presses the mouse on a link or button, and holds it there until `release`.
    #[track_caller]
    pub fn hold(&self, text: &str) {
        self.use_mouse(Some(text), &["pointerDown"]);
    }

    pub fn release(&self) {
        self.use_mouse(None, &["pointerUp"]);
    }

    #[track_caller]
    pub fn double_click(&self, text: &str) {
        self.use_mouse(Some(text), &["pointerDown", "pointerUp", "pointerDown", "pointerUp"]);
    }

    #[track_caller]
    fn use_mouse(&self, over: Option<&str>, kinds: &[&str]) {
        let found = over.map(|text| eventually(text, || self.find(&Self::control(text))));
        let moves = found.map(|id| json!({"type": "pointerMove", "origin": {ELEMENT: id}, "x": 0, "y": 0, "duration": 0}));
        let presses = kinds.iter().map(|kind| json!({"type": kind, "button": 0}));
        let actions = Vec::from_iter(moves.into_iter().chain(presses));
        self.ask(
            "/actions",
            json!({"actions": [{"type": "pointer", "id": "mouse", "actions": actions}]}),
        );
    }

    /// Sets a field of a date and a time, since the keys for that depend on the locale.
    #[track_caller]
    pub fn set_time(&self, id: &str, rfc3339: &str) {
        self.wait_until(&format!(
            "(field => {{
                if (!field) return false;
                const time = new Date('{rfc3339}');
                field.valueAsNumber = time - time.getTimezoneOffset() * 60000;
                return ['input', 'change'].every(name => field.dispatchEvent(new Event(name)));
            }})(document.getElementById('{id}'))"
        ));
    }

    #[track_caller]
    pub fn fill_in(&self, id: &str, text: &str) {
        self.act(&format!("//*[@id='{id}']"), "clear", json!({}));
        self.act(&format!("//*[@id='{id}']"), "value", json!({"text": text}));
    }

    pub fn press(&self, key: &str) {
        let actions = ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key}));
        self.ask(
            "/actions",
            json!({"actions": [{"type": "key", "id": "keys", "actions": actions}]}),
        );
    }

    /// The text of the first element that matches, if one does.
    pub fn text(&self, selector: &str) -> Option<String> {
        let read = "(e => e?.innerText ?? e?.textContent)";
        let text = self.evaluate(&format!("{read}(document.querySelector({selector:?}))"));
        text.as_str().map(str::to_owned)
    }

    /// Waits until the first element that matches shows all of these, and returns its text.
    #[track_caller]
    pub fn sees(&self, selector: &str, pieces: &[&str]) -> String {
        eventually(&format!("{pieces:?} in {selector}"), || {
            self.text(selector).filter(|text| pieces.iter().all(|piece| text.contains(piece)))
        })
    }

    /// Waits until this many elements match.
    #[track_caller]
    pub fn counts(&self, selector: &str, number: usize) {
        eventually(&format!("{number} of {selector}"), || {
            (self.count(selector) == number).then_some(())
        });
    }

    pub fn count(&self, selector: &str) -> Value {
        self.evaluate(&format!("document.querySelectorAll({selector:?}).length"))
    }

    /// Exceptions and breaches of the page's policy, but not requests that were refused.
    pub fn faults(&self) -> Vec<Value> {
        let log = self.ask("/se/log", json!({"type": "browser"}));
        log.as_array()
            .unwrap()
            .iter()
            .filter(|entry| entry["source"] != "network")
            .cloned()
            .collect()
    }

    /// Checks that the view fits a phone and a desktop. If `SCREENSHOTS` names a folder, it saves
    /// `NAME-phone.png` and `NAME.png` there.
    #[track_caller]
    pub fn photograph(&self, name: &str) {
        for (suffix, width, height) in [("-phone", 390, 844), ("", 1360, 900)] {
            let params =
                json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
            self.ask(
                "/goog/cdp/execute",
                json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": params}),
            );
            self.wait_until(&format!("innerWidth == {width}"));
            if let Some(folder) = std::env::var_os("SCREENSHOTS").map(std::path::PathBuf::from) {
                let picture = self.session.get("/screenshot").json(200)["value"].take();
                let picture = BASE64_STANDARD.decode(picture.as_str().unwrap()).unwrap();
                std::fs::write(folder.join(format!("{name}{suffix}.png")), picture).unwrap();
            }
            assert_eq!(self.evaluate(STICKING_OUT), json!([]), "{name} at {width} px");
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the page shows {}", self.evaluate("document.body.innerText.slice(0, 3000)"));
            eprintln!("and has logged {:?}", self.faults());
        }
        _ = self.session.try_send("DELETE", "", "text/plain", b"");
    }
}
