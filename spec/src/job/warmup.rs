//! Warm-ups: one for each node, or for each shared server, and the parameters that they run with.

use crate::job::plan::Plan;
use crate::job::point::Point;
use crate::syntax::diagnostic::Result;
use std::collections::BTreeSet;

/// The fields that a shared server holds on to from point to point.
fn is_held_by_a_server(field: &str) -> bool {
    !matches!(field, "power_limit" | "gpu_clock" | "timeout" | "stop_signal" | "stop_grace" | "retries")
}

impl Plan {
    pub(crate) fn warmup_changes(&self) -> Vec<(&str, &str)> {
        let with = self.spec.warmup.iter().flat_map(|warmup| &warmup.with);
        with.map(|(name, _, value)| (name.as_str(), value.as_str())).collect()
    }

    /// Those that leave the server as it is.
    fn changes_for_a_server(&self) -> Vec<(&str, &str)> {
        let fields = self.spec.fields.iter().filter(|(name, _)| is_held_by_a_server(name));
        let mut fixed = BTreeSet::from_iter(self.spec.server_params().unwrap_or_default());
        fixed.extend(fields.flat_map(|(_, field)| field.template.names()));
        let fixed = self.spec.through_derive(fixed);
        self.warmup_changes().into_iter().filter(|(name, _)| !fixed.contains(name)).collect()
    }

    pub(crate) fn warmup_with(&self, point: u32, with: &[(&str, &str)]) -> Result<Point> {
        let mut point = Point::new(&self.spec, self.params_with(point, with)?)?;
        for field in self.spec.warmup.iter().flat_map(|warmup| warmup.timeout.iter().chain(&warmup.stop_signal)) {
            point.set(&field.name, field)?;
        }
        Ok(point)
    }

    /// Whether each shared server gets a warm-up before its first point.
    pub fn warms_servers(&self) -> bool {
        self.spec.has_warmup() && self.spec.shares_servers()
    }

    /// Whether each node gets one. Its servers' do for it, unless `with` asks for another server.
    pub fn warms_nodes(&self) -> bool {
        let params = |with: Vec<(&str, &str)>| self.params_with(1, &with).ok();
        self.spec.has_warmup()
            && (!self.warms_servers() || params(self.warmup_changes()) != params(self.changes_for_a_server()))
    }

    /// The warm-up of the server that is started for `point`.
    pub fn server_warmup(&self, point: u32) -> Result<Point> {
        // `with` was tried only with the first point, and may make a derived parameter of another divide by zero.
        self.warmup_with(point, &self.changes_for_a_server()).or_else(|_| self.warmup_with(point, &[]))
    }
}
