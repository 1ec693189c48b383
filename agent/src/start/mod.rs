//! An agent's start and its stop.

mod node;
mod parts;

use std::time::{Duration, Instant};

use node::Node;
use parts::Parts;

use crate::error::Error;
use crate::options::Options;
use crate::shards::Input;
use crate::version::Closed;

/// How long a daemon waits for its goodbyes to be sent.
const GOODBYE: Duration = Duration::from_millis(200);
/// How often a stopping daemon checks whether its work is done.
const LEAVE_POLL: Duration = Duration::from_millis(50);

/// Runs an agent on this thread until `stop` returns, and then ends every instance. A daemon first
/// finishes its work, unless `stop` returns again.
pub fn run(options: Options, mut stop: impl AsyncFnMut()) -> Result<(), Error> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let start = async {
            let (node, listener) = Node::open(options).await?;
            Parts::start(&node, listener).await.map(|parts| (node, parts))
        };
        let (node, parts) = tokio::select! {
            biased;
            () = stop() => return Ok(()),
            started = start => started?,
        };
        serve(&node, parts, stop).await
    })
}

async fn serve(node: &Node, parts: Parts, mut stop: impl AsyncFnMut()) -> Result<(), Error> {
    let Parts { link, reconciler, drivers, threads, http, readiness, closing, store, recorder } =
        parts;
    let (shards, home) = (reconciler.shards.clone(), reconciler.home.clone());
    let (serving, report) = (reconciler.serving.clone(), reconciler.report.clone());
    let (controller, is_daemon) = (link.handle.clone(), node.saved.is_some());
    let runtime = link.reporter.runtime.clone();
    let close = || serving.send_modify(|serving| serving.closed = Some(Closed::Stopping));
    let finish_work = async {
        report.send_modify(|report| report.leaving = true);
        let notice = readiness.give_notice(Instant::now()).min(node.runs.stop_timeout() / 2);
        if !notice.is_zero() {
            tracing::info!(
                "taking runs for {notice:.0?} more, until balancers have seen /readyz fail"
            );
            tokio::time::sleep(notice).await;
        }
        close();
        loop {
            shards.send(Input::Leave);
            let is_released =
                shards.query(|shard, _| shard.is_released()).await.iter().all(|it| *it);
            let is_done = is_released && !home.is_busy();
            // It sleeps after the last run too, whose answer may be on its way to a peer.
            tokio::time::sleep(LEAVE_POLL).await;
            if is_done {
                break;
            }
        }
        closing.cancel();
        _ = http.await;
    };
    let stopped = async {
        stop().await;
        if is_daemon {
            let patience = node.runs.stop_timeout();
            tracing::info!(
                "finishing its work, for up to {patience:?}; another signal stops it at once"
            );
            tokio::select! {
                () = finish_work => {}
                () = tokio::time::sleep(patience) => {
                    tracing::warn!("stopping with work under way, which will be recovered")
                }
                () = stop() => {}
            }
        }
    };
    let outcome = tokio::select! {
        biased;
        () = stopped => Ok(()),
        refusal = link.keep() => Err(refusal),
        never = reconciler.run(node.id(), node.saved_cluster.is_some()) => match never {},
    };
    // This comes before any wait, or the controller would take the end of the link's streams for a
    // fault.
    if is_daemon {
        controller.say_goodbye();
    }
    close();
    shards.send(Input::Stop);
    _ = drivers.await;
    tokio::join!(store.finish(), recorder.finish(), runtime.close());
    node.endpoint.close(0u32.into(), b"");
    if is_daemon {
        _ = tokio::time::timeout(GOODBYE, node.endpoint.wait_idle()).await;
    }
    drop(threads);
    outcome
}
