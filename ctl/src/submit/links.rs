//! The links on the way to the files of a job's metrics, through which two paths can be one file.

use anyhow::Result;
use berth_spec::claim::{Variables, literal_directory};
use berth_spec::{MetricSource, Plan};
use std::collections::BTreeMap;
use std::path::Path;

/// Only so many points are looked at, since their paths seldom go through different links.
const POINTS: u32 = 256;

/// Each link, and where it leads. `directory` is the submitter's.
pub fn to_metric_files(plan: &Plan, directory: &Path) -> Result<BTreeMap<String, String>> {
    let mut links = BTreeMap::new();
    if !plan.spec.metrics.iter().any(|metric| matches!(metric.source, MetricSource::File { .. })) {
        return Ok(links);
    }
    for number in 1..=plan.total().min(POINTS) {
        let point = plan.point(number)?;
        let outer = |name: &str| std::env::var(name).ok().filter(|_| !berth_spec::is_set_by_berth(name));
        for claim in Variables::new(&plan.spec, &point, &outer).claims(directory, &|_| true) {
            for link in Path::new(literal_directory(&claim.glob)).ancestors().filter(|path| path.is_symlink()) {
                let Ok(target) = link.canonicalize() else { continue };
                links.insert(link.to_string_lossy().into_owned(), target.to_string_lossy().into_owned());
            }
        }
    }
    Ok(links)
}
