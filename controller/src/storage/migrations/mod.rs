//! Brings what earlier releases stored to the present format. No other code knows their formats.
//!
//! The first commit raises the store's format, so that no earlier release opens it half converted. A converted record
//! can be told from one that isn't, so the work can be killed anywhere and run again.

mod format_2;
mod snapshots;

pub use format_2::{convert_point, strip_point};
pub use snapshots::{encrypt_snapshots, plain_snapshot_name};

use crate::storage::cold::Database;
use crate::storage::kv::Term;
use crate::storage::records::{CLUSTER, FORMAT, PAGE, POINTS, put};
use anyhow::Result;
use berth_proto::store::v1::ClusterRecord;

/// Whether all of the store's records can be read.
pub fn is_up_to_date(cluster: &ClusterRecord) -> bool {
    cluster.format == FORMAT && cluster.unconverted_from.is_none()
}

/// The leader runs it before it reads anything else.
pub async fn migrate(db: &Database, term: &mut dyn Term, cluster: &mut ClusterRecord) -> Result<()> {
    if cluster.format < FORMAT {
        tracing::info!("converting the store from format {} to {FORMAT}", cluster.format);
        cluster.format = FORMAT;
        cluster.unconverted_from = Some(String::new());
        term.commit(vec![vec![put(CLUSTER.to_owned(), cluster)]]).await?;
    }
    while let Some(from) = cluster.unconverted_from.take() {
        let page = db.scan(POINTS, &from, PAGE).await?;
        cluster.unconverted_from = page.get(PAGE - 1).map(|(last, _)| format!("{last}\0"));
        let mut units = Vec::new();
        for (rest, value) in page {
            let converted = convert_point(&format!("{POINTS}{rest}"), value)?.unwrap_or_default();
            units.extend(converted.into_iter().map(|(key, value)| vec![(key, Some(value))]));
        }
        units.push(vec![put(CLUSTER.to_owned(), cluster)]);
        term.commit(units).await?;
        if db.moves {
            move_out(db, term).await?;
        }
    }
    Ok(())
}

/// A long history would fill etcd, so what has been converted goes back to the object store at once.
async fn move_out(db: &Database, term: &mut dyn Term) -> Result<()> {
    loop {
        let moved = db.prepare_move(POINTS, "", |_, _| false).await?;
        if moved.is_empty() {
            return db.store.compact().await;
        }
        term.commit(moved.writes(db).await?).await?;
    }
}
