//! How engines that speak Docker's API differ.

use super::engine::explain;
use bollard::Docker;
use bollard::models::DeviceRequest;

#[derive(Clone, Copy, Default)]
pub(super) struct Flavour {
    /// Whether NVIDIA's GPUs are asked for through the Container Device Interface, and not through NVIDIA's hook.
    pub uses_cdi: bool,
    /// Its root is the account that runs it, and every other id is one that can't enter that account's directories.
    pub is_rootless: bool,
}

impl Flavour {
    pub async fn of(docker: &Docker, gpus: &[String]) -> Result<Flavour, String> {
        let is_root = crate::host::account::is_root();
        if gpus.is_empty() && is_root {
            return Ok(Flavour::default());
        }
        let info = docker.info().await.map_err(explain)?;
        let components = docker.version().await.map_err(explain)?.components.unwrap_or_default();
        // Podman drops any other kind of request without a word, and the job would run on the CPU.
        let is_podman = components.iter().any(|component| component.name.contains("Podman"));
        let specs = info.cdi_spec_dirs.into_iter().flatten().flat_map(std::fs::read_dir).flatten().flatten();
        let specs: String = specs.flat_map(|spec| std::fs::read_to_string(spec.path())).collect();
        Ok(Flavour {
            uses_cdi: is_podman || gpus.iter().all(|uuid| specs.contains(uuid)),
            is_rootless: !is_root && info.security_options.iter().flatten().any(|option| option == "name=rootless"),
        })
    }

    pub fn request_for(self, gpus: &[String]) -> DeviceRequest {
        if self.uses_cdi {
            let device_ids = Some(gpus.iter().map(|uuid| format!("nvidia.com/gpu={uuid}")).collect());
            DeviceRequest { driver: Some("cdi".to_owned()), device_ids, ..Default::default() }
        } else {
            let capabilities = Some(vec![vec!["gpu".to_owned()]]);
            DeviceRequest { device_ids: Some(gpus.to_vec()), capabilities, ..Default::default() }
        }
    }
}

#[test]
fn through_cdi_gpus_are_asked_for_by_their_qualified_names() {
    let request = Flavour { uses_cdi: true, is_rootless: false }.request_for(&["GPU-b".to_owned()]);
    let expected = serde_json::json!({"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=GPU-b"]});
    assert_eq!(serde_json::to_value(request).unwrap(), expected);
}
