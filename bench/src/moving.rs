//! The time that word count spends moving data: by default, and with its values sent through S3.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::child::Child;
use crate::http::{self, Connection};
use crate::levada::{self, Levada};
use crate::report::{Report, Row, Target};
use crate::samples::percentile;
use crate::words;

const ROUNDS: usize = 3;
const RUNS: u64 = 10;
const KEY: &str = "benchmark";

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    let (scratch, address) = (levada::scratch_on_disk()?, levada::free_address()?);
    std::fs::create_dir_all(scratch.path().join("s3/values"))?;
    let mut minio = Command::new("minio");
    minio.args(["server", "s3", "--certs-dir", "certs", "--address", &address.to_string()]);
    minio.envs([("MINIO_ROOT_USER", KEY), ("MINIO_ROOT_PASSWORD", KEY)]);
    minio.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")]);
    let Ok(mut minio) = Child::spawn(minio.current_dir(scratch.path())) else {
        report.note("`moving` was skipped: it needs `minio`.");
        return Ok(());
    };
    let (began, ready) = (Instant::now(), http::get(address, "/minio/health/cluster", ""));
    while Connection::open(address).and_then(|mut server| server.exchange(&ready)).is_err() {
        let is_up = minio.wait(Duration::from_millis(50))?.is_none();
        ensure!(is_up && began.elapsed() < http::PATIENCE, "minio: {}", minio.last_words());
    }

    let mut through_s3 = levada.configured(
        "store_floor = '0'\nspill_limit = '0'\nreclaim_after = 0\nremote_store = 's3://values'",
    );
    through_s3.env = vec![
        ("AWS_ENDPOINT_URL", format!("http://{address}")),
        ("AWS_ALLOW_HTTP", "true".into()),
        ("AWS_ACCESS_KEY_ID", KEY.into()),
        ("AWS_SECRET_ACCESS_KEY", KEY.into()),
    ];
    let mut times = [Vec::new(), Vec::new(), Vec::new()];
    for round in 1..=ROUNDS {
        eprintln!("moving: round {round} of {ROUNDS}");
        let sides = [(levada, false), (&through_s3, false), (levada, true)];
        for ((levada, is_hollow), times) in sides.into_iter().zip(&mut times) {
            let measure = |dev: &_| words::measure(dev, RUNS, is_hollow);
            times.push(levada.with_dev(&[words::WORKFLOW], measure)?.between_ms);
        }
    }
    let [ours, s3, hollow] = times.map(|mut times| percentile(&mut times, 50));
    report.push(Row::plain("moving (with the hops)", "ms", ours, Some(s3), None));
    let target = Some(Target::RatioUnder(0.05));
    report.push(Row::plain("moving", "ms", ours - hollow, Some(s3 - hollow), target));
    report.note("The peer of `moving` sends every value over 64 KiB through MinIO on loopback.");
    report.note("`moving` is the time outside functions, less that of a run that passes no data.");
    Ok(())
}
