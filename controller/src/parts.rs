//! Builds the parts of a controller that leads, and sets their tasks going until it leads no more.

use std::io;
use std::sync::Arc;

use axum::Router;
use levada_proto::control::Enrolment;
use levada_system::Sealer;
use tokio::sync::{Notify, Semaphore, watch};

use crate::audit::AuditLog;
use crate::controller::Controller;
use crate::draining::Drainer;
use crate::error::Error;
use crate::feedback::{Meter, Source, Usage};
use crate::handle::ClusterHandle;
use crate::http;
use crate::ledger::Ledger;
use crate::link::Links;
use crate::members::Members;
use crate::metrics::Metrics;
use crate::options::Options;
use crate::packs::Packs;
use crate::planner::Planner;
use crate::review::Reviewer;
use crate::schedules::Schedules;
use crate::secrets::Secrets;
use crate::sessions::Sessions;
use crate::versions::Versions;

const PLAN_TRANSFERS: usize = 8;

/// What the parts are built on.
pub(crate) struct Foundation {
    pub ledger: Ledger,
    pub sessions: Sessions,
    pub packs: Arc<Packs>,
    pub audit: AuditLog,
    pub sealer: Arc<Sealer>,
    /// What further controllers are given, if there is a database.
    pub enrolment: Option<Enrolment>,
}

pub(crate) struct Parts {
    pub controller: Controller,
    pub routes: Router,
    pub links: Arc<Links>,
}

impl Parts {
    pub async fn start(foundation: Foundation, options: &Options) -> Result<Self, Error> {
        let Foundation { ledger, sessions, packs, audit, sealer, enrolment } = foundation;
        let Options { is_local, tuning, .. } = *options;
        let cluster =
            ClusterHandle { ledger: Arc::new(ledger), sessions: watch::Sender::new(sessions) };
        cluster.ledger.change(|_| Ok(())).await?;
        let members = Members {
            cluster: cluster.clone(),
            certificate_lifetime: tuning.certificate_lifetime,
            enrolment: enrolment.map(Arc::new),
        };

        let metrics = Arc::new(Metrics::new().map_err(io::Error::other)?);
        let (usage, arrivals) = (Arc::<Usage>::default(), Arc::<Notify>::default());
        let planner = Arc::new(Planner::new(
            cluster.clone(),
            packs.clone(),
            usage.clone(),
            metrics.repartitions.clone(),
            tuning.cooling_off,
        ));
        let versions = Arc::new(Versions {
            cluster: cluster.clone(),
            packs: packs.clone(),
            planner: planner.clone(),
        });
        let secrets = Arc::new(Secrets { cluster: cluster.clone(), packs: packs.clone(), sealer });
        let schedules = Arc::new(Schedules { cluster: cluster.clone(), packs: packs.clone() });
        let lost_coordinators =
            schedules.clone().report_lost_coordinators(metrics.schedule_due_at.clone());
        let meter = Meter {
            cluster: cluster.clone(),
            source: Source::new(options.prometheus.clone())?,
            usage: usage.clone(),
            is_up: metrics.measuring.clone(),
        };
        let routes = http::routes(http::Parts {
            cluster: cluster.clone(),
            versions: versions.clone(),
            schedules,
            secrets: secrets.clone(),
            drainer: Arc::new(Drainer { cluster: cluster.clone(), is_local }),
            audit: audit.clone(),
            usage,
            metrics,
        });
        let links = Arc::new(Links {
            cluster: cluster.clone(),
            members: members.clone(),
            packs,
            secrets: secrets.clone(),
            audit,
            routes: routes.clone(),
            arrivals: arrivals.clone(),
            plan_transfers: Semaphore::new(PLAN_TRANSFERS),
        });
        let reviewer = Reviewer {
            cluster: cluster.clone(),
            planner: planner.clone(),
            versions: versions.clone(),
            arrivals,
        };

        let deposed = || cluster.ledger.deposed.clone();
        tokio::spawn(
            deposed().run_until_cancelled_owned(meter.run(move |round| planner.take_round(round))),
        );
        tokio::spawn(deposed().run_until_cancelled_owned(reviewer.run()));
        tokio::spawn(deposed().run_until_cancelled_owned(lost_coordinators));
        Ok(Self { controller: Controller { cluster, members, versions, secrets }, routes, links })
    }
}
