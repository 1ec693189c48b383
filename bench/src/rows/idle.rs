//! What the agent costs while it waits: its own process, without its instances.

use std::time::Duration;

use anyhow::Result;

use crate::effort::seconds;
use crate::report::{Report, Target};
use crate::rig::{Levada, Load};
use crate::workload::CHAIN10;

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    levada.with_dev(&[CHAIN10.workflow], |dev| {
        Load::connect(&dev.api, CHAIN10)?.drive(Duration::ZERO, 1)?;
        let agent = dev.agent()?;
        report
            .row("CPU", "% of a core", agent.busy_percent(seconds(10.0))?)
            .target(Target::Under(1.0));
        report.row("memory", "MiB", agent.resident_mib()?).target(Target::Under(40.0));
        Ok(())
    })
}
