//! What makes two points the same run.

use crate::leader::jobs::orders;
use anyhow::Result;
use berth_proto::v1;
use berth_spec::Plan;
use prost::Message;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The parts of an identity, as users know them.
pub const PARTS: [&str; 7] = [
    "the parameters",
    "the directory",
    "`run` or `load`",
    "`server` or `servers`",
    "`env`",
    "`measure`",
    "the GPUs, the image or the mounts",
];

pub type Identity = [[u8; 32]; PARTS.len()];

/// `ranges` are the parameters that either job writes as a range.
pub fn identity(plan: &Plan, number: u32, environment: &v1::Environment, ranges: &[&str]) -> Result<Identity> {
    let point = plan.point_for_comparing(number, ranges)?;
    let mut work = orders::work(&plan.spec, &point, 0);
    let others = (1..point.request.copies.len()).map(|position| orders::work(&plan.spec, &point, position).server);
    let names = plan.spec.servers.iter().map(|server| (&server.name, &server.after));
    work.params.sort_by(|a, b| a.name.cmp(&b.name));
    let directory = Path::new(std::ffi::OsStr::from_bytes(&environment.directory));
    let script = plan.spec.slurm.as_ref().map(|slurm| &slurm.script);
    let parts = [
        format!("{:?}", std::mem::take(&mut work.params)),
        format!("{:?}", directory.join(std::mem::take(&mut work.workdir))),
        format!("{:?} {script:?}", work.run.take()),
        format!("{:?} {:?} {:?}", work.server.take(), Vec::from_iter(others), Vec::from_iter(names)),
        format!("{:?}", std::mem::take(&mut work.env)),
        format!("{:?}", work.measure.take()),
        format!("{:?} {:?}", work.encode_to_vec(), point.request),
    ];
    Ok(parts.map(|part| berth_client::fingerprint(part.as_bytes())))
}
