//! What a new job's `search` may not be combined with, and what it is warned about.

use crate::job::plan::Plan;
use crate::job::spec::OnFailure;
use crate::load::J_PER_TOKEN;
use crate::syntax::diagnostic::{Diagnostic, Result};
use berth_search::Budget;

impl Plan {
    /// Refuses a search that needs a metric which every run would leave null.
    fn check_search_metrics(&self) -> Result<()> {
        let spec = &self.spec;
        let Some(load) = &spec.load else { return Ok(()) };
        let has_gpus = self.lanes().iter().any(|lane| lane.request.gpus > 0);
        for expr in spec.search.iter().flat_map(|search| search.expressions()) {
            let never =
                |name: &str| Diagnostic::new(expr.span, format!("`{name}` would never have a value")).focus(name);
            if expr.names().contains(&"goodput_per_s") && load.node.get("slo").is_none() {
                return Err(never("goodput_per_s").hint("give `load` an `slo`, such as `{ttft_ms: 500}`"));
            } else if expr.names().contains(&J_PER_TOKEN) && (!spec.has_server() || !has_gpus) {
                return Err(never(J_PER_TOKEN).hint("it takes a `server` on the job's own GPUs"));
            }
        }
        Ok(())
    }

    pub(super) fn check_search(&self) -> Result<Option<Diagnostic>> {
        let spec = &self.spec;
        let Some((search, grid)) = spec.search.as_ref().zip(self.search()) else { return Ok(None) };
        let error = |field: &str, message: &str| Diagnostic::new(spec.span_of(field), message);
        if spec.cutoff.is_some() {
            return Err(error("cutoff", "`search` and `cutoff` would both choose the points")
                .hint("remove `cutoff`, and put its bound in `within`"));
        } else if spec.on_failure == OnFailure::Stop {
            return Err(error(
                "on_failure",
                "in a search, a point that fails is outside its bounds, and stops nothing",
            )
            .hint("remove `on_failure`"));
        } else if matches!(search.budget, Some(Budget::GpuSeconds(_))) && grid.series().iter().all(|it| it.gpus == 0) {
            return Err(error("search", "`budget` is GPU time, but the job has no GPU").hint("give a number of points"));
        }
        self.check_search_metrics()?;
        let has_no_choice = grid.series().len() > 1 && grid.series().iter().all(|series| series.steps.len() == 1);
        Ok(has_no_choice.then(|| {
            let message = format!("the search runs every point, since no two differ only in `{}`", search.axis);
            Diagnostic::new(search.axis_span, message).hint("compute what goes with it under `derive`")
        }))
    }
}
