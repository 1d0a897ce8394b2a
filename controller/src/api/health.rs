//! gRPC's standard services: health and reflection. They need no token, and each controller answers for itself.

use crate::leader::Route;
use berth_proto::v1::{agents_server, cluster_server};
use tokio::sync::watch;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;
use tonic_reflection::server::Builder;

pub(crate) fn is_standard_call(path: &str) -> bool {
    path.starts_with("/grpc.")
}

pub(crate) fn reflection() -> Builder<'static> {
    Builder::configure()
        .register_encoded_file_descriptor_set(berth_proto::DESCRIPTORS)
        .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
}

pub(crate) async fn report(reporter: HealthReporter, mut route: watch::Receiver<Route>) -> anyhow::Result<()> {
    loop {
        let status = route.borrow_and_update().obstacle().map_or(ServingStatus::Serving, |_| ServingStatus::NotServing);
        for service in ["", cluster_server::SERVICE_NAME, agents_server::SERVICE_NAME] {
            reporter.set_service_status(service, status).await;
        }
        route.changed().await?;
    }
}
