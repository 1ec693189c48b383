//! Deals with a request's body that was answered before it was read, as in a refusal.
//!
//! The next request on the connection comes after that body. A small one is therefore read and
//! dropped. For any other, the answer says that the connection closes.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::http::{HeaderValue, Request, header};
use axum::response::Response;
use http_body_util::BodyExt;
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use tokio::time::timeout;

const SMALL_BYTES: u64 = 1 << 20;
/// How long the rest of a body is read. Many clients see no answer until they have sent it all.
const LINGER: Duration = Duration::from_secs(10);

/// A request's body, whose rest is read when it is dropped.
pub(crate) struct Drained {
    /// None once it has ended.
    body: Option<Incoming>,
    /// True while the client waits to be asked for the body.
    awaits_continue: bool,
    ending: Ending,
}

/// Says whether a request's connection must close. None if it surely need not.
#[derive(Clone)]
pub(crate) struct Ending(Option<Arc<AtomicBool>>);

pub(crate) fn watch(request: Request<Incoming>) -> (Request<Drained>, Ending) {
    let awaits_continue = request.headers().contains_key(header::EXPECT);
    let is_small = request.body().size_hint().upper().is_some_and(|bytes| bytes <= SMALL_BYTES);
    let ending = Ending((awaits_continue || !is_small).then(Arc::default));
    let wrap = |body| Drained { body: Some(body), awaits_continue, ending: ending.clone() };
    (request.map(wrap), ending)
}

impl Ending {
    pub fn announce(self, mut response: Response) -> Response {
        if self.0.is_some_and(|must_close| must_close.load(Ordering::Relaxed)) {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }
}

impl Body for Drained {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.awaits_continue = false;
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(body).poll_frame(context));
        if !matches!(frame, Some(Ok(_))) {
            self.body = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}

impl Drop for Drained {
    fn drop(&mut self) {
        let Some(mut body) = self.body.take().filter(|body| !body.is_end_stream()) else { return };
        self.ending.0.iter().for_each(|must_close| must_close.store(true, Ordering::Relaxed));
        if !self.awaits_continue {
            let drain = async move { while let Some(Ok(_)) = body.frame().await {} };
            tokio::spawn(timeout(LINGER, drain));
        }
    }
}
