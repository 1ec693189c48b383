//! Large values between agents: `pass64m` across two nodes, less its time on one.

use anyhow::{Result, ensure};
use serde_json::json;

use super::floor::{BULK_BYTES, tcp_ms, tls_ms};
use crate::effort::pick;
use crate::report::{Report, Target};
use crate::rig::{self, Levada, Variant};
use crate::samples::Figure;
use crate::workload::Workload;

const PASS: Workload = Workload::passing(BULK_BYTES as u64 >> 20);

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    let apart =
        Variant::of(PASS.workflow, |file| file["functions"]["fill"]["avoid"] = json!(["sample"]))?;
    let rate = |milliseconds: f64| BULK_BYTES as f64 / milliseconds / 1e3;
    let [mut ours, mut tcp, mut tls] = [const { Vec::new() }; 3];
    for _ in 0..pick(5, 1) {
        let within = levada.with_dev(&[PASS.workflow], |dev| rig::measure(&dev.api, PASS))?;
        let across = levada.on_two_nodes().with_dev(&[apart.path()], |dev| {
            let round = rig::measure(&dev.api, PASS)?;
            let plan = dev.api.json("/v1/workflows/buffer/plan")?;
            let [first, second] = [0, 1].map(|group| &plan["groups"][group]["nodes"]);
            ensure!(second.is_array() && first != second, "the steps share a node: {plan}");
            Ok(round)
        })?;
        ours.push(rate(across.median_ms - within.median_ms));
        tcp.push(rate(tcp_ms()?));
        tls.push(rate(tls_ms()?));
    }
    let (name, ours) = ("64 MiB between agents, on loopback", Figure::of(ours));
    let row = report.row(name, "MB/s", ours);
    row.beside("TLS over TCP", Figure::of(tls)).target(Target::RatioAtLeast(0.8));
    report.row(name, "MB/s", ours).beside("TCP", Figure::of(tcp));
    Ok(())
}
