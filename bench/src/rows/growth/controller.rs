//! The load on a real controller, from simulated agents that join it over QUIC, send heartbeats and
//! answer its requests for metrics.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use levada_net::tls::{Admit, CONTROLLER_NAME, Credentials};
use levada_net::{link, token};
use levada_proto::NodeId;
use levada_proto::cluster::Capacity;
use levada_proto::control::Identity;
use levada_proto::control::{
    self, Claim, Greeting, HEARTBEAT, MEASURED, Sample, Series, ToAgent, Welcome,
};
use quinn::{Connection, Endpoint, RecvStream, SendStream};
use rcgen::KeyPair;
use tokio::sync::{oneshot, watch};

use crate::effort::{pick, seconds};
use crate::report::{Report, Target};
use crate::rig::http::PATIENCE;
use crate::rig::{Daemon, Levada, Machine, Process, free_address};

const CAPACITY: Capacity =
    Capacity { slots: 64, cores: 8, memory_bytes: 1 << 36, quota_bytes: 1 << 32, gained_bytes: 0 };
/// Of a workflow, on each node.
const STEPS: usize = 3;
/// One thread makes the handshakes of them all.
const BETWEEN_ARRIVALS: Duration = Duration::from_millis(10);

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    let mut before: Option<(u32, [f64; 2])> = None;
    for count in pick([10, 100, 1000], [2, 5, 20]) {
        let figures = load_of(levada, count).with_context(|| format!("{count} nodes"))?;
        for (index, (what, unit)) in
            [("CPU", "% of a core"), ("memory", "MiB")].into_iter().enumerate()
        {
            let row = report.row(format!("{count} nodes, {what}"), unit, figures[index]);
            if let Some((fewer, earlier)) = before {
                let linear = Target::RatioAtMost(1.5 * f64::from(count) / f64::from(fewer));
                row.beside(format!("{fewer} nodes"), earlier[index]).target(linear);
            }
        }
        before = Some((count, figures));
    }
    report.note("Once all are up. No run sends the controller anything.");
    Ok(())
}

fn load_of(levada: &Levada, count: u32) -> Result<[f64; 2]> {
    let address = free_address()?;
    let flags = ["--listen", &address.to_string()];
    let controller = Daemon::controller(levada, &Machine::HOST, address.port(), &flags)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let join_token = controller.join_token()?;
    let members = (0..count).map(|_| runtime.block_on(join(address, &join_token)));
    let members = members.collect::<Result<Vec<_>>>()?;
    eprintln!("  {count} nodes have joined");
    for ((node, endpoint), turn) in members.into_iter().zip(0..) {
        runtime.spawn(async move {
            tokio::time::sleep(BETWEEN_ARRIVALS * turn).await;
            // As an agent does, it connects again after a failure.
            while be_member(node, &endpoint, address).await.is_err() {
                tokio::time::sleep(HEARTBEAT + BETWEEN_ARRIVALS * turn).await;
            }
        });
    }
    let (stop, stopped) = oneshot::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(|| runtime.block_on(stopped));
        let _stop = stop;
        watch_controller(&controller, count)
    })
}

fn watch_controller(Daemon { api, child, .. }: &Daemon, count: u32) -> Result<[f64; 2]> {
    let all_are_up =
        || Ok::<_, anyhow::Error>(api.metric_with("nodes", "\"up\"")? == f64::from(count));
    let (began, process) = (Instant::now(), Process::of(child.id()));
    while !all_are_up()? {
        ensure!(began.elapsed() < PATIENCE, "not all nodes came up");
        std::thread::sleep(Duration::from_millis(100));
    }
    std::thread::sleep(pick(8 * HEARTBEAT, 2 * HEARTBEAT));
    let busy = process.busy_percent(seconds(10.0))?;
    ensure!(all_are_up()? && api.metric("measurements_up")? == 1.0, "it has lost some nodes");
    Ok([busy, process.resident_mib()?])
}

async fn join(controller: SocketAddr, token: &str) -> Result<(NodeId, Endpoint)> {
    let (key, socket) = (
        KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?,
        UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?,
    );
    let address = socket.local_addr()?;
    let claim = Claim::Newcomer {
        token: token.into(),
        name: format!("at-{}", address.port()),
        exact: true,
        public_key: key.public_key_raw().to_vec(),
    };
    let newcomer = link::newcomer_endpoint(controller, token::pin_of(token).context("no pin")?)?;
    let connection = link::connect(&newcomer, controller, CONTROLLER_NAME).await?;
    let (Welcome { node, root, certificate, .. }, ..) = greet(&connection, claim, address).await?;
    let credentials = Credentials::new(&Identity { root, certificate, key: key.serialize_der() })?;
    Ok((node, link::endpoint(socket, &credentials, Admit::Members)?))
}

async fn greet(
    connection: &Connection,
    claim: Claim,
    address: SocketAddr,
) -> Result<(Welcome, SendStream, RecvStream)> {
    let (mut send, mut receive) = connection.open_bi().await?;
    let is_member = matches!(claim, Claim::Member(_));
    link::write_frame(&mut send, &Greeting { claim, address, capacity: CAPACITY }).await?;
    if is_member {
        link::write_frame(&mut send, &control::LastKnown::default()).await?;
    }
    let welcome: Result<Welcome, String> = link::read_frame(&mut receive).await?;
    Ok((welcome.map_err(|why| anyhow!(why))?, send, receive))
}

async fn be_member(
    node: NodeId,
    endpoint: &Endpoint,
    controller: SocketAddr,
) -> Result<Infallible> {
    let connection = link::connect(endpoint, controller, CONTROLLER_NAME).await?;
    let (_, send, receive) =
        greet(&connection, Claim::Member(node), endpoint.local_addr()?).await?;
    let (revision, revisions) = watch::channel(0);
    tokio::select! {
        broken = hear(receive, revision) => broken,
        broken = report(send, revisions) => broken,
        broken = give_metrics(&connection) => broken,
    }
}

async fn hear(mut stream: RecvStream, revision: watch::Sender<u64>) -> Result<Infallible> {
    loop {
        if let ToAgent::Cluster(cluster) = link::read_frame(&mut stream).await? {
            revision.send_replace(cluster.revision);
        }
    }
}

async fn report(mut stream: SendStream, mut revisions: watch::Receiver<u64>) -> Result<Infallible> {
    loop {
        _ = tokio::time::timeout(HEARTBEAT, revisions.changed()).await;
        let revision = *revisions.borrow_and_update();
        let report =
            control::Report { revision, capacity: CAPACITY, booted: true, ..Default::default() };
        link::write_frame(&mut stream, &report).await?;
    }
}

async fn give_metrics(connection: &Connection) -> Result<Infallible> {
    let series = |name: &str, step| Series {
        name: name.into(),
        workflow: "simulated".into(),
        step: format!("s{step}"),
        ..Series::default()
    };
    let all = MEASURED.iter().flat_map(|name| (0..STEPS).map(|step| (series(name, step), 0.0)));
    let mut samples: Vec<Sample> = all.collect();
    loop {
        let (mut send, mut receive) = connection.accept_bi().await?;
        link::read_frame::<control::Question>(&mut receive).await?;
        samples.iter_mut().for_each(|sample| sample.1 += 1.0);
        link::write_frame(&mut send, &samples).await?;
    }
}
