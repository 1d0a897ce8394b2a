//! The links on the way to the files of a job's metrics, through which two paths can be one file.

use anyhow::Result;
use berth_spec::Plan;
use berth_spec::claim::{Variables, literal_directory};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// Only so many points are looked at, since their paths seldom go through different links.
const POINTS: u32 = 256;

/// Each link, and where it leads. `directory` is the submitter's.
pub fn to_metric_files(plan: &Plan, directory: &Path) -> Result<BTreeMap<String, String>> {
    if !plan.spec.reads_files() {
        return Ok(BTreeMap::new());
    }
    let outer = |name: &str| std::env::var(name).ok().filter(|_| !berth_spec::is_set_by_berth(name));
    let mut on_the_way = BTreeSet::new();
    for number in 1..=plan.total().min(POINTS) {
        for claim in Variables::new(&plan.spec, &plan.point(number)?, &outer).claims(directory, &|_| true) {
            on_the_way.extend(Path::new(literal_directory(&claim.glob)).ancestors().map(Path::to_owned));
        }
    }
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let links = on_the_way.iter().filter(|path| path.is_symlink());
    Ok(links.filter_map(|link| Some((text(link), text(&link.canonicalize().ok()?)))).collect())
}
