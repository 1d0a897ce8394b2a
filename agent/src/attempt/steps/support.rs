//! The steps of a member that only serves the first member's run. Its GPUs are measured as a run's would be.

use super::{Attempt, Tried, present, samples};
use crate::attempt::machine::Seen;
use crate::failure::Failure;
use crate::gpu::Meter;
use berth_proto::v1::cue::Stage;

pub(super) enum Support {
    NotBegun,
    Measured(Box<Meter>),
    /// An earlier agent began it, and took the samples along.
    Inherited,
}

impl Attempt<'_> {
    pub(super) fn adopt_support(&mut self) -> Tried {
        self.allocation.sessions.open(self.env()?, self.allocation.lease.clone());
        self.support = Support::Inherited;
        Ok(())
    }

    /// It must come before the server is announced, since the run may then begin.
    pub(super) async fn begin_support(&mut self) -> Tried {
        if let Support::NotBegun = self.support {
            let env = self.env()?;
            present(self.allocation.resources.as_mut())?.record.supports = Some(self.start.attempt_id());
            self.record()?;
            let mut meter = Meter::start(&self.node.gpus, env.gpus(), self.allocation.id, false);
            meter.begin().await;
            self.support = Support::Measured(meter.into());
        }
        Ok(())
    }

    pub(super) async fn support(&mut self) -> Tried<Seen> {
        let support = std::mem::replace(&mut self.support, Support::Inherited);
        let until_the_end = self.await_cue_beside_server(Stage::Finish, Failure::cancelled);
        let Support::Measured(mut meter) = support else {
            let seen = until_the_end.await;
            if self.has_sensors() {
                self.warn(["the agent restarted during the run, so energy and peaks weren't measured".to_owned()]);
            }
            return seen;
        };
        let (seen, samples) = samples::record(&meter.gauge(), until_the_end).await;
        self.timing.samples = samples;
        let measured = meter.measure_to_the_end().await;
        self.note_measured(measured.as_ref().map(|it| it.length), measured, meter.conditions());
        seen
    }
}
