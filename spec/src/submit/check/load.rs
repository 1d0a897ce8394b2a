//! What a new job's `load` may not be combined with, and what it is warned about.

use crate::job::plan::Plan;
use crate::job::server::Ready;
use crate::job::spec::Spec;
use crate::syntax::diagnostic::{Diagnostic, Result};

impl Spec {
    pub(super) fn check_load(&self) -> Result<()> {
        let Some(load) = &self.load else { return Ok(()) };
        let error = |field: &str, message: &str| Diagnostic::new(self.span_of(field), message);
        if self.run.is_some() {
            Err(error("load", "`load` stands in place of `run`, and the job has both")
                .hint("remove one; a script of your own can call `ctl load`"))
        } else if self.measure.is_some() {
            Err(error("measure", "`load` chooses its own window to measure").hint("remove `measure`"))
        } else if !self.has_server() && load.url().is_none() {
            Err(error("load", "`load` has no server to go to").hint("add `server`, or give it a `url`"))
        } else {
            Ok(())
        }
    }
}

impl Plan {
    pub(super) fn check_load(&self) -> Result<Vec<Diagnostic>> {
        let spec = &self.spec;
        let Some(load) = &spec.load else { return Ok(Vec::new()) };
        let at = |field: &str, message: &str| Diagnostic::new(spec.span_of(field), message);
        let requests = || self.lanes().iter().map(|lane| &lane.request);
        let mut warnings = Vec::new();
        let Some(server) = spec.last_server() else {
            if spec.field("gpus").is_none() {
                warnings.push(at("load", "the job has no server of its own, yet holds a GPU").hint("add `gpus: 0`"));
            }
            return Ok(warnings);
        };
        let goes_to_own_port = load.url().is_none() && spec.server_url().is_some_and(|url| url.contains("BERTH_PORT"));
        if goes_to_own_port && requests().any(|request| request.ports == 0) {
            return Err(at("ports", "`load` goes to the job's port, but `ports` is 0").hint("remove `ports`"));
        } else if goes_to_own_port && spec.shown_port(server).is_none() && !matches!(server.ready, Some(Ready::Url(_)))
        {
            let message = "`load` goes to `$BERTH_PORT`, and nothing shows that the server listens there";
            warnings.push(
                Diagnostic::new(server.span, message)
                    .hint("start it with `--port $BERTH_PORT`, or give `load` a `url`"),
            );
        }
        let runs_again = self.total() > 1 || spec.has_warmup();
        if let Some(seed) = load.node.get("seed")
            && spec.shares_servers()
            && spec.servers.iter().all(|server| server.reset.is_none())
            && runs_again
        {
            let message = "with a `seed`, the shared server may have a point's prompts in its cache already";
            warnings
                .push(Diagnostic::new(seed.span, message).hint("remove `seed`, or empty the cache in `server.reset`"));
        }
        Ok(warnings)
    }
}
