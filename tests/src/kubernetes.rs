//! A real Kubernetes, whose first node is named `sandbox`, with Berth's image loaded.

use crate::{Outcome, Shell, binary, cache, free_address, has, may, repository, wait_until};
use serde_json::Value;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Two would starve each other.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

pub struct Kubernetes {
    /// On this machine. Its files are the node's too, and `$CHART` is the chart.
    pub shell: Shell,
    _turn: MutexGuard<'static, ()>,
}

/// Berth's image in the Docker engine, until this is dropped.
pub struct BerthImage(pub String);

impl BerthImage {
    pub fn build(shell: &Shell) -> Option<BerthImage> {
        may("use a Docker engine", Command::new("docker").arg("info")).then_some(())?;
        ["busybox", "strip"].into_iter().all(crate::has_program).then_some(())?;
        let name = format!("localhost/berth:{}", free_address().replace(':', "-"));
        shell.ok(&format!("{}/deploy/build-image {} {name}", repository().display(), binary().display()));
        Some(BerthImage(name))
    }
}

impl Drop for BerthImage {
    fn drop(&mut self) {
        let _ = Command::new("docker").args(["rmi", &self.0]).output();
    }
}

impl Kubernetes {
    pub fn start() -> Option<Kubernetes> {
        has("Kubernetes", cache().join("kubernetes/installed").exists()).then_some(())?;
        may("make namespaces", Command::new("unshare").args(["--net", "--pid", "--fork", "true"])).then_some(())?;
        let (turn, mut shell) = (ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner), Shell::default());
        let image = BerthImage::build(&shell)?;
        shell.export("KUBE_SANDBOX_TOOLS", cache().join("kubernetes").display());
        shell.export("SANDBOX", repository().join("tests/kube-sandbox").display());
        shell.export("CHART", repository().join("helm").display());
        shell.export("IMAGE", &image.0);
        let kubernetes = Kubernetes { shell, _turn: turn };
        kubernetes
            .shell
            .ok("$SANDBOX up ../kube && docker save $IMAGE -o ../image.tar && $SANDBOX load ../kube ../image.tar");
        kubernetes.ok("kubectl create namespace lab; kubectl config set-context --current --namespace lab");
        Some(kubernetes)
    }

    /// Its name is `second`.
    pub fn add_node(&self) {
        self.shell.ok("$SANDBOX join ../second ../kube && $SANDBOX load ../second ../image.tar");
    }

    /// On the first node, and outside any Pod.
    pub fn run(&self, script: &str) -> Outcome {
        self.shell.run(&Kubernetes::on_the_node(script))
    }

    pub fn on_the_node(script: &str) -> String {
        format!("$SANDBOX exec ../kube bash -o pipefail -c '{}'", script.replace('\'', r"'\''"))
    }

    #[track_caller]
    pub fn ok(&self, script: &str) -> String {
        self.shell.ok(&Kubernetes::on_the_node(&format!("set -e; {script}")))
    }

    #[track_caller]
    pub fn json(&self, script: &str) -> Value {
        serde_json::from_str(&self.ok(script)).unwrap()
    }

    #[track_caller]
    pub fn await_output(&self, script: &str, part: &str) {
        wait_until(&format!("`{script}` says `{part}`"), || self.run(script).stdout.contains(part));
    }

    /// `object` is YAML on one line.
    #[track_caller]
    pub fn apply(&self, object: &str) {
        self.shell.write("../object.yaml", &format!("---\n{object}"));
        self.ok("kubectl apply -f ../object.yaml");
    }

    /// The cluster has no provisioner.
    pub fn add_volume(&self, name: &str, access: &str) {
        let path = self.shell.state(name);
        let spec =
            format!("{{capacity: {{storage: 1Ti}}, accessModes: [{access}], hostPath: {{path: {}}}}}", path.display());
        let volume = format!("{{apiVersion: v1, kind: PersistentVolume, metadata: {{name: {name}}}, spec: {spec}}}");
        self.ok(&format!("mkdir -m 777 {}", path.display()));
        self.apply(&volume);
    }

    /// Installs the release `berth` on a node port, and logs in with the line that its notes give.
    pub fn install(&self, flags: &str) {
        let notes = self.ok(&format!(
            "helm install berth $CHART --wait --timeout 4m --set image.repository=${{IMAGE%:*}},image.tag=${{IMAGE#*:}},service.type=NodePort {flags}"
        ));
        let login = notes.lines().find(|line| line.contains("ctl login")).unwrap();
        wait_until("the node port leads to the controller", || self.run(login).status == 0);
        self.await_output("ctl nodes --json", r#""ready""#);
    }

    /// The names of those that are one component of the release, separated by spaces.
    pub fn pods(&self, component: &str) -> String {
        self.ok(&format!(
            "kubectl get pods -l app.kubernetes.io/component={component} -o 'jsonpath={{.items[*].metadata.name}}'"
        ))
    }
}

impl Drop for Kubernetes {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let script = "kubectl get pods -o wide; kubectl get events --field-selector type=Warning | tail -20; ctl jobs --all; ctl nodes
                kubectl logs --all-containers --prefix --tail 15 -l app.kubernetes.io/name=berth --max-log-requests 20 --ignore-errors";
            eprintln!("{}", self.run(script).stdout);
        }
        self.shell.run("$SANDBOX down ../second; $SANDBOX down ../kube");
    }
}
