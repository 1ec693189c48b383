//! An instance's identity, and the commands that it gets.

use std::sync::Arc;

use levada_dispatch::{DeviceId, InstanceId, Report};
use levada_engine::Call;
use levada_memory::{Booking, InstanceMemory, Lending};
use levada_runtime::Sandbox;
use levada_workflow::{Function, Protocol};
use tokio::sync::mpsc;

use crate::context::{InstanceContext, ShardLink};
use crate::overseer::Overseer;
use crate::version::LoadedVersion;

pub(crate) struct Instance {
    pub id: InstanceId,
    pub context: Arc<InstanceContext>,
    pub shard: Arc<ShardLink>,
    pub version: Arc<LoadedVersion>,
    /// An index into the workflow's functions.
    pub function: usize,
    pub devices: Vec<DeviceId>,
    pub overseer: Arc<Overseer>,
    pub booking: Arc<Booking>,
}

pub(crate) enum Command {
    Run(Arc<Call>),
    /// Give back the pipelined calls that have not begun.
    Withdraw,
}

pub(crate) struct Inbox(pub mpsc::UnboundedReceiver<Command>);

impl Inbox {
    /// Waits for a call, and ignores `Withdraw`: the instance must have no pipelined calls.
    /// Cancel-safe.
    pub async fn next_call(&mut self) -> Option<Arc<Call>> {
        loop {
            if let Command::Run(call) = self.0.recv().await? {
                return Some(call);
            }
        }
    }
}

impl Instance {
    pub fn function(&self) -> &Function {
        &self.version.workflow.functions[self.function]
    }

    pub fn report(&self, report: Report) {
        (self.shard.report)(self.id, report);
    }

    /// Returns false if the call is cancelled, or its lease has run out.
    pub fn may_begin(&self, call: &Call) -> bool {
        call.may_begin(self.shard.origin.elapsed())
    }

    /// Returns the current revisions of the function's secrets.
    pub fn secret_revisions(&self) -> Vec<Option<u64>> {
        self.function().secrets.iter().map(|name| self.context.secrets.revision(name)).collect()
    }

    pub fn measure_memory(&self, sandbox: &Sandbox) -> Arc<InstanceMemory> {
        let lending = match self.function() {
            // To hit a lowered limit would repeat all the calls that share the instance.
            Function { calls_per_instance: 2.., .. } => Lending::Never,
            // Its next call's process starts with all its `memory`.
            Function { protocol: Protocol::Exec, .. } => Lending::ToTheStore,
            _ => Lending::ToInstancesToo,
        };
        let function = &self.version.memory[self.function];
        self.context.memory.measure(function, sandbox, self.booking.clone(), lending)
    }
}
