//! A point of several members: one on each of its `nodes`, or one for each copy of its `servers`.

use crate::job::point::{MAX_GPUS, MAX_PORTS, Point, Request};
use crate::job::spec::Spec;
use crate::syntax::diagnostic::{Diagnostic, Result};
use crate::syntax::field::Field;
use crate::syntax::units;

/// An attempt's record has them all, and must stay small.
pub const MAX_MEMBERS: u32 = 256;

/// One copy of one of `servers`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ServerCopy {
    /// Its position in [`Spec::servers`].
    pub server: usize,
    /// It counts from 0.
    pub number: u32,
    pub gpus: u32,
    pub ports: u32,
}

impl Request {
    pub fn node_count(&self) -> u32 {
        self.nodes.max(1)
    }

    pub fn member_count(&self) -> usize {
        self.copies.len().max(self.node_count() as usize)
    }

    pub fn total_gpus(&self) -> u32 {
        self.gpus * self.node_count()
    }

    /// Whether it may take more than one node.
    pub fn is_wide(&self) -> bool {
        self.nodes > 1 || (self.spread && self.copies.iter().filter(|copy| copy.gpus > 0).count() > 1)
    }
}

impl Point {
    /// The last server comes first, since it shares its member with `run` or `load`.
    pub(super) fn add_copies(&mut self, spec: &Spec) -> Result<()> {
        let Point { params, request, .. } = self;
        let whole = |field: &Option<Field>, least, most, default| {
            field.as_ref().map_or(Ok(default), |field| field.value(params, |text| units::whole(text, least, most)))
        };
        let last = spec.servers.len() - 1;
        for position in [last].into_iter().chain(0..last) {
            let server = &spec.servers[position];
            let gpus = whole(&server.gpus, 0, MAX_GPUS, 0)?;
            let ports = whole(&server.ports, 1, MAX_PORTS, request.ports.max(1))?;
            let count = whole(&server.copies, u32::from(position == last), MAX_MEMBERS, 1)?;
            request.copies.extend((0..count).map(|number| ServerCopy { server: position, number, gpus, ports }));
            if request.copies.len() > MAX_MEMBERS as usize {
                let message =
                    format!("the servers have more than the limit of {MAX_MEMBERS} copies{}", params.clause());
                return Err(Diagnostic::new(spec.span_of("servers"), message).hint("lower `copies`"));
            } else if position == last && count > 1 && spec.load.as_ref().is_some_and(|load| load.url().is_none()) {
                let message = format!(
                    "`load` goes to one address, but {} has {count} copies{}",
                    server.in_words(),
                    params.clause()
                );
                return Err(Diagnostic::new(server.span, message).hint("add a proxy for them, as the last server"));
            }
        }
        request.gpus = request.copies.iter().map(|copy| copy.gpus).sum();
        Ok(())
    }

    pub(super) fn check_members(&self, spec: &Spec) -> Result<()> {
        let Point { params, request, .. } = self;
        let several = if request.nodes > 1 { "`nodes`" } else { "`spread`" };
        let (field, message, hint) = if request.spread && !spec.has_named_servers() {
            ("spread", "`spread` is for `servers`".to_owned(), "remove it; `nodes` runs one command on several nodes")
        } else if !request.is_wide() {
            return Ok(());
        } else if request.gpu_share_mib.is_some() {
            ("gpu_share", format!("`gpu_share` is a part of one GPU, but the job has {several}"), "remove one of them")
        } else if spec.pin {
            let hint = "remove `pin`; `labels` can keep the points to some nodes";
            ("pin", format!("`pin` keeps points on one node, but the job has {several}"), hint)
        } else if request.node.is_some() && request.nodes > 1 {
            ("node", format!("`node` names one node, but `nodes` is {}", request.nodes), "choose them with `labels`")
        } else if spec.load.is_some() && !spec.has_server() {
            ("nodes", "`load` runs on one node, and there is no server for the others".to_owned(), "remove `nodes`")
        } else if spec.slurm.is_some() && self.image.is_some() {
            let hint = "remove `image`, or the script's `srun`: with `nodes`, `run` runs on each node";
            ("image", "a Slurm script of several nodes can't run in an image".to_owned(), hint)
        } else if spec.slurm.is_some() && spec.has_server() {
            ("slurm", "a Slurm script of several nodes can't have a server".to_owned(), "start that with `srun`")
        } else {
            return Ok(());
        };
        Err(Diagnostic::new(spec.span_of(field), message + &params.clause()).hint(hint))
    }
}
