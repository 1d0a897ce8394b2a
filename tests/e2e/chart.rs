//! The Helm chart, on a real Kubernetes.

use crate::web::MAKE_CERTIFICATE;
use crate::{assert_has, column};
use berth_tests::{Kubernetes, Shell, installed, repository, wait_until};

/// Jobs see the test's working directory as /shared.
pub const SHARED: &str = r#"--set-json 'jobs.volumes=[{"name": "shared", "hostPath": {"path": "'$PWD'"}}]' --set-json 'jobs.volumeMounts=[{"name": "shared", "mountPath": "/shared"}]'"#;
const LONG_SWEEP: &str = "sweep: {n: [1, 2, 3]}
gpus: 2
run: echo before; touch /shared/begun$n; until [ -e /shared/go ]; do sleep 0.1; done; echo after $n
metrics: {last: 'after (\\d)'}";

/// What a site with a cloud role, a private CA and rules of its own would set.
const SITE: &str = "controller: &daemon
  serviceAccount: {annotations: {role: daemons}}
  podAnnotations: {team: lab}
  podLabels: {cost: 7}
  volumes: [{name: ca, configMap: {name: ca}}]
  volumeMounts: [{name: ca, mountPath: /ca}]
agent: *daemon
jobs: {serviceAccount: {annotations: {role: jobs}}, annotations: {team: lab}, labels: {cost: 7}, priorityClassName: high}
hooks: {podAnnotations: {team: lab}, podLabels: {cost: 7}}";

fn shell() -> Option<Shell> {
    let mut shell = Shell::default();
    shell.export("HELM", installed("kubernetes/conda/bin/helm")?.display());
    shell.export("CHART", repository().join("helm").display());
    Some(shell)
}

#[test]
fn the_chart_lints_and_refuses_wrong_values_with_the_reason() {
    let Some(shell) = shell() else { return };
    let monitored = "serviceMonitor.enabled=true,prometheusRule.enabled=true,dashboards.enabled=true,telemetry.endpoint=http://c:4318";
    let own_etcd = "controller.replicas=3,etcd.endpoints={https://e:2379},etcd.tlsSecret=a,etcd.authSecret=b,objectStore.url=s3://b/p,objectStore.secret=c";
    for values in [
        "agent.simulateGpus=4",
        monitored,
        own_etcd,
        "web.enabled=true,web.url=https://berth.test,web.proxies={10.0.0.0/8}",
        "service.type=LoadBalancer,existingSecret=mine,imagePullSecrets={a},agent.labels.rack=7",
    ] {
        shell.ok(&format!("$HELM lint --strict $CHART --set '{values}' && $HELM template x $CHART --set '{values}'"));
    }
    let kinds = shell.ok(&format!(
        "$HELM template x $CHART --set {monitored} -s templates/monitoring.yaml | grep ^kind | sort | xargs"
    ));
    assert_eq!(kinds.replace("kind: ", ""), "ConfigMap ConfigMap ConfigMap PrometheusRule ServiceMonitor");
    for (values, reason) in [
        ("controller.replicas=3", "replicas elect their leader through etcd: set etcd.bundled=true"),
        ("controller.replicas=3,etcd.bundled=true", "set objectStore.url"),
        ("etcd.bundled=true,etcd.endpoints={http://e:2379}", "for an etcd of your own"),
        ("web.enabled=true,web.tlsSecret=a", "set web.url"),
        ("web.enabled=true,web.url=https://berth.test", "either web.tlsSecret, or web.proxies"),
        ("agent.simulateGPUs=4", "'simulateGPUs' not allowed"),
        ("image.repository=localhost:5000/berth:1", "put that in image.tag"),
        ("agent.simulateGpus=four", "/agent/simulateGpus"),
        ("telemetry.endpoint=collector:4318", "/telemetry/endpoint"),
        ("jobs.volumeMounts[0].name=data", "isn't in jobs.volumes"),
        ("controller.volumeMounts[0].name=ca", "isn't in controller.volumes"),
    ] {
        assert_has(shell.fails(1, &format!("$HELM template x $CHART --set '{values}'")), reason);
    }
}

#[test]
fn the_controller_is_told_to_compact_or_export_only_where_that_was_chosen() {
    let Some(shell) = shell() else { return };
    shell.ok("cp -r $CHART reused; cp $CHART/../tests/fixtures/first-chart-values.yaml reused/values.yaml");
    let render = |chart: &str, values: &str| {
        shell.ok(&format!("$HELM template x {chart} --set 'objectStore.url=s3://b/p,{values}'"))
    };
    let (own, bundled) = ("etcd.endpoints={http://e:2379}", "etcd.bundled=true");
    for (chart, values, variable, expected) in [
        ("$CHART", own, "ETCD_COMPACT", None),
        ("$CHART", &format!("{own},etcd.compact=true"), "ETCD_COMPACT", Some("true")),
        ("$CHART", &format!("{own},etcd.compact=false"), "ETCD_COMPACT", Some("false")),
        ("$CHART", bundled, "ETCD_COMPACT", Some("true")),
        ("reused", own, "ETCD_COMPACT", None),
        ("reused", &format!("{own},etcd.compact=false"), "ETCD_COMPACT", Some("false")),
        ("reused", bundled, "ETCD_COMPACT", Some("true")),
        ("$CHART", own, "EXPORT_JOB_METRICS", None),
        ("$CHART", "controller.exportJobMetrics=true", "EXPORT_JOB_METRICS", Some("true")),
        ("$CHART", "controller.exportJobMetrics=false", "EXPORT_JOB_METRICS", Some("false")),
    ] {
        let manifests = render(chart, values);
        let given = manifests.split_once(&format!("BERTH_{variable},")).and_then(|(_, rest)| rest.split('"').nth(1));
        assert_eq!(given, expected, "{chart} with {values}");
    }
    for chart in ["$CHART", "reused"] {
        assert_has(render(chart, bundled), "/etcd:v3.5.33");
        assert_has(render(chart, own), r#"appProtocol: "tls""#);
    }
}

/// `disturb` happens while two of a sweep's three points run.
fn loses_nothing(kube: &Kubernetes, disturb: impl FnOnce()) {
    kube.shell.write("job.yaml", LONG_SWEEP);
    let id = kube.ok("ctl submit -f job.yaml");
    wait_until("two points run", || ["begun1", "begun2"].iter().all(|file| kube.shell.path(file).exists()));
    disturb();
    kube.await_output(&format!("touch go; ctl show {id}"), "succeeded");
    let rows = kube.json(&format!("ctl wait {id}; ctl results {id} --json"));
    assert_eq!(column(rows.as_array().unwrap(), "/metrics/last"), "1 2 3");
    for point in 1..=3 {
        assert_eq!(kube.ok(&format!("ctl logs {id}.{point}")), format!("before\nafter {point}"));
        assert_eq!(kube.json(&format!("ctl show {id}.{point} --json"))["attempts"].as_array().unwrap().len(), 1);
    }
}

#[test]
fn a_release_is_installed_used_upgraded_under_a_job_and_uninstalled() {
    let Some(kube) = Kubernetes::start() else { return };
    kube.add_volume("data", "ReadWriteOnce");
    kube.shell.write("site.yaml", SITE);
    kube.ok("kubectl create configmap ca --from-literal ca.crt=ours; kubectl create priorityclass high --value 100");
    kube.shell.ok(MAKE_CERTIFICATE);
    kube.ok("kubectl create secret tls page --cert cert.pem --key key.pem");
    let web = "web.enabled=true,web.url=https://berth.test:30443,web.tlsSecret=page,web.service.type=NodePort,web.service.nodePort=30443";
    kube.install(&format!("-f site.yaml --set agent.simulateGpus=4,dashboards.enabled=true,{web} {SHARED}"));
    assert_has(kube.ok("helm test berth --logs"), "ran in the Pod berth-job-1-1-run-");
    let table = kube.ok("ctl submit -f $CHART/../examples/quickstart.yaml --wait");
    assert_eq!(table.lines().filter(|row| row.contains("succeeded")).count(), 6, "{table}");
    let node = kube.ok("kubectl get pods -l app.kubernetes.io/component=web -o 'jsonpath={.items[0].status.hostIP}'");
    let curl = format!("curl -sS --cacert cert.pem --resolve berth.test:30443:{node} https://berth.test:30443");
    kube.await_output(&curl, "<title>Berth</title>");
    let token = "kubectl get secret berth-keys -o 'jsonpath={.data.admin\\.token}' | base64 -d";
    let session = kube.json(&format!("{token} | {curl}/api/session --data-binary @-"))["session"].take();
    assert_eq!(kube.json(&format!("{curl}/api/jobs --oauth2-bearer {session}"))["jobs"][0]["name"], "quickstart");
    let mounted = "kubectl get configmap berth-dashboard-node -o 'jsonpath={.data.berth-node\\.json}'";
    kube.ok(&format!("{mounted} | cmp - $CHART/dashboards/node.json"));
    for denied in ["get secrets", "list pods", "create pods -n default", "patch nodes"] {
        assert_eq!(
            kube.run(&format!("kubectl auth can-i {denied} --as system:serviceaccount:lab:berth-agent")).stdout,
            "no\n"
        );
    }

    loses_nothing(&kube, || {
        for (component, role) in [("agent", "daemons"), ("controller", "daemons"), ("job", "jobs")] {
            let pod =
                &kube.json(&format!("kubectl get pods -l app.kubernetes.io/component={component} -o json"))["items"][0];
            let fields = [
                "/spec/serviceAccountName",
                "/spec/priorityClassName",
                "/metadata/annotations/team",
                "/metadata/labels/cost",
            ];
            let account = format!("berth-{component}");
            assert_eq!(
                fields.map(|field| pod.pointer(field).unwrap().as_str().unwrap()),
                [&account, "high", "lab", "7"]
            );
            assert_eq!(
                kube.json(&format!("kubectl get sa {account} -o json"))["metadata"]["annotations"]["role"],
                role
            );
        }
        for daemon in ["daemonset/berth-agent", "deployment/berth-controller"] {
            assert_eq!(kube.ok(&format!("kubectl exec {daemon} -- cat /ca/ca.crt")), "ours");
        }
        let before = ["agent", "controller", "job"].map(|component| kube.pods(component));
        kube.ok("helm upgrade berth $CHART --reuse-values --wait --set logFormat=json");
        kube.ok("kubectl rollout status daemonset berth-agent");
        assert!(kube.pods("agent") != before[0] && kube.pods("controller") != before[1]);
        kube.ok("kubectl delete pod -l app.kubernetes.io/component=agent");
    });
    let to_etcd = "helm upgrade berth $CHART --reuse-values --set etcd.bundled=true,objectStore.url=s3://b/p";
    assert_has(kube.run(to_etcd).stderr, "this would change the store");

    let id = kube.ok("ctl submit --run 'echo > /shared/last; sleep 600'");
    kube.shell.await_line("last");
    kube.ok("helm uninstall berth --wait");
    wait_until("no Pod of the release is left", || kube.ok("kubectl get pods -o name") == "pod/berth-test");
    // The keys and the volume are kept, so the results are there again. This time, as the default notes say.
    let notes = kube.ok("helm install berth $CHART --wait --set image.repository=${IMAGE%:*},image.tag=${IMAGE#*:},agent.simulateGpus=4");
    let line = |part: &str| notes.lines().find(|line| line.contains(part)).unwrap();
    kube.ok(&format!(
        "{}\n trap \"kill $!\" EXIT; until {}; do :; done; ctl show {id} > shown",
        line("port-forward").replace('&', "2>&1 &"),
        line("ctl login")
    ));
    assert_has(kube.shell.read("shown"), "cancelled");
}

const OVER_TWO_NODES: &str = r#"nodes: 2
gpus: 1
retries: 1
run: |
  if [ $BERTH_NODE_RANK = 0 ]; then
    nc -l -p $MASTER_PORT < /dev/null > heard & wait $!; cat heard
  else
    until echo "hello from rank 1 to $MASTER_ADDR" | nc $MASTER_ADDR $MASTER_PORT 2>/dev/null; do sleep 0.1; done
  fi
  echo $BERTH_POD > /shared/pod-$BERTH_ATTEMPT-$BERTH_NODE
  until [ -e /shared/go ]; do sleep 0.1; done
workdir: /tmp"#;

#[test]
fn a_job_over_two_nodes_outlasts_a_rolling_upgrade_and_is_tried_again_whole_after_a_drain() {
    let Some(kube) = Kubernetes::start() else { return };
    kube.add_node();
    kube.add_volume("data", "ReadWriteOnce");
    kube.install(&format!(
        r"--set 'agent.simulateGpus=2,controller.nodeSelector.kubernetes\.io/hostname=sandbox' {SHARED}"
    ));
    kube.await_output("ctl nodes --json | grep -cw ready", "2");
    kube.shell.write("job.yaml", OVER_TWO_NODES);
    kube.ok("ctl submit -f job.yaml");
    let pods = ["sandbox", "second"].map(|node| kube.shell.await_line(&format!("pod-1-{node}")));
    assert_eq!(kube.ok("ctl exec 1 --rank 1 -- sh -c 'echo $BERTH_POD'"), pods[1]);

    kube.ok("helm upgrade berth $CHART --reuse-values --wait --set logFormat=json; kubectl rollout status daemonset berth-agent");
    kube.await_output("ctl nodes --json | grep -cw ready", "2");
    assert_eq!(kube.pods("job").split(' ').count(), 2);
    assert_eq!(kube.json("ctl show 1 --json")["attempts"].as_array().unwrap().len(), 1);

    kube.ok("kubectl drain second --ignore-daemonsets --force --delete-emptydir-data --timeout 90s");
    wait_until("the other member is stopped too", || kube.pods("job").is_empty());
    kube.ok("touch go; kubectl uncordon second");
    kube.ok("ctl wait 1");
    let attempts = kube.json("ctl show 1 --json")["attempts"].as_array().unwrap().clone();
    assert_has(&attempts[0]["reason"], "rank 1 on node second");
    assert_eq!((attempts.len(), attempts[1]["members"].as_array().unwrap().len()), (2, 2));
    assert_eq!(kube.ok("ctl logs 1 --attempt 1 --rank 0 | head -1"), "hello from rank 1 to 10.244.0.1");

    // Each server is a Pod, on either node.
    kube.shell.write(
        "job.yaml",
        "spread: true
servers:
  back: {gpus: 2, copies: 2, run: 'cd $BERTH_SCRATCH; echo $BERTH_NODE > index.html; exec httpd -f -p $BERTH_PORT'}
run: for address in $BERTH_BACK_ADDRS; do wget -qO- $address; done | sort",
    );
    kube.ok("ctl submit -f job.yaml --wait");
    assert_eq!(kube.ok("ctl logs 2"), "sandbox\nsecond");
}

/// As the manual says to replace one.
fn lose_volume(kube: &Kubernetes, member: &str) {
    kube.ok(&format!("kubectl delete pvc --wait=false data-{member}; kubectl delete pod {member}"));
}

#[test]
fn three_replicas_on_the_bundled_etcd_outlast_the_loss_of_a_leader_and_a_volume_and_an_upgrade() {
    let Some(etcd) = installed("newer/usr/bin/etcd") else { return };
    let Some(kube) = Kubernetes::start() else { return };
    kube.shell.ok(&format!("mkdir -p ../etcd/bin; cp {} ../etcd/bin", etcd.display()));
    kube.shell.ok(
        "set -e; cd ../etcd
        (ldd $(type -P sh) bin/etcd || true) | grep -o '/[^ :]* (' | tr -d ' (' | sort -u | xargs cp -L --parents -t .
        tar -c . | docker import --change 'ENV PATH=/bin' - $IMAGE-etcd; docker save $IMAGE-etcd -o ../image.tar; docker rmi $IMAGE-etcd
        $SANDBOX load ../kube ../image.tar",
    );
    (0..6).for_each(|member| kube.add_volume(&format!("etcd{member}"), "ReadWriteOnce"));
    kube.add_volume("objects", "ReadWriteMany");
    kube.ok("echo '---\n{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: objects}, spec: {accessModes: [ReadWriteMany], resources: {requests: {storage: 1Gi}}}}' | kubectl apply -f -");
    kube.install(&format!("--set agent.simulateGpus=4,controller.replicas=3,etcd.bundled=true,etcd.image=$IMAGE-etcd,objectStore.existingClaim=objects {SHARED}"));
    let stranger =
        kube.run("curl -ksS https://$(kubectl get pod berth-etcd-0 -o 'jsonpath={.status.podIP}'):2379/version");
    assert!(stranger.status != 0 && stranger.stdout.is_empty(), "{stranger:?}");
    loses_nothing(&kube, || {
        let certificate = || kube.ok("kubectl get secret berth-etcd -o 'jsonpath={.data}'");
        let (before, controllers) = (certificate(), kube.pods("controller"));
        let leads = |pod: &&str| {
            kube.ok(&format!("kubectl exec {pod} -- wget -qO- 127.0.0.1:9470/metrics | grep ^berth_leader"))
                .ends_with('1')
        };
        kube.ok(&format!("kubectl delete pod {} berth-etcd-1", controllers.split(' ').find(leads).unwrap()));
        kube.ok("helm upgrade berth $CHART --reuse-values --wait --set logFormat=json");
        assert_eq!(certificate(), before);
        lose_volume(&kube, "berth-etcd-0");
        kube.await_output("kubectl logs berth-etcd-0 -c join", "joins the existing cluster");
        kube.ok("kubectl wait --for condition=Ready --timeout 90s pod/berth-etcd-0");
    });

    // The two could make a quorum of their own, with nothing in it.
    kube.ok(
        "kubectl scale statefulset berth-etcd --replicas 1 && kubectl wait --for delete --timeout 90s pod/berth-etcd-{1,2} &&
        kubectl delete pvc data-berth-etcd-{1,2} && kubectl scale statefulset berth-etcd --replicas 3",
    );
    for member in ["berth-etcd-1", "berth-etcd-2"] {
        kube.await_output(&format!("kubectl logs {member} -c join"), "only a quorum can take this member back");
    }
}
