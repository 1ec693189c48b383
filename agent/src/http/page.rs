//! The web page's files. They hold no data, so they need no token.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// The content security policy: nothing comes from elsewhere, and no text can become markup or
/// code.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[$((concat!("/page/", $name), include_str!(concat!("../../page/", $name)))),*]
    };
}

const INDEX: &str = include_str!("../../page/index.html");
const FILES: &[(&str, &str)] = files![
    "actions/action.js",
    "actions/bulk.js",
    "actions/cancel.js",
    "actions/form.js",
    "actions/once.js",
    "actions/redrive.js",
    "actions/rerun.js",
    "actions/rollback.js",
    "actions/schedules.js",
    "actions/signal.js",
    "actions/start.js",
    "actions/typed.js",
    "api.js",
    "app.js",
    "format.js",
    "graph/draw.js",
    "graph/fold.js",
    "graph/picture.js",
    "icon.svg",
    "json.js",
    "live.js",
    "run/bars.js",
    "run/failure.js",
    "run/list.js",
    "run/logs.js",
    "run/outages.js",
    "run/step.js",
    "run/timeline.js",
    "run/values.js",
    "run/waits.js",
    "session.js",
    "style.css",
    "ui/announcements.js",
    "ui/dialog.js",
    "ui/parts.js",
    "ui/pointer.js",
    "ui/save.js",
    "ui/theme.js",
    "ui/value.js",
    "vendor/dagre.js",
    "vendor/hooks.js",
    "vendor/preact.js",
    "views/login.js",
    "views/nodes.js",
    "views/run.js",
    "views/runs.js",
    "views/schedules.js",
    "views/workflow.js",
    "views/workflows.js",
    "workflow/schedules.js",
    "workflow/versions.js",
];

pub(super) fn routes() -> Router {
    FILES.iter().chain(&[("/", INDEX)]).fold(Router::new(), |router, &(path, text)| {
        let media_type = match path.rsplit('.').next() {
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/html; charset=utf-8",
        };
        let headers = [
            (header::CONTENT_TYPE, media_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, text)))
    })
}
