//! Jobs as Pods, on a real Kubernetes.

use crate::chart::SHARED;
use crate::{assert_has, column};
use berth_tests::{FakeNvml, Kubernetes, Terminal, installed, repository, wait_until};

/// With the chart's defaults for real GPUs. The fake driver gets to the agent in its data directory.
fn on_nvml(nvml: &FakeNvml) -> Option<Kubernetes> {
    let kube = Kubernetes::start()?;
    kube.add_volume("data", "ReadWriteOnce");
    kube.ok("chmod 755 ..; chmod 1777 .; kubectl create secret generic lab --from-literal FROM_CHART=yes
        echo '---\n{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: nvidia}, handler: runc}' | kubectl apply -f -");
    let driver = format!(
        "agent.dataDir={},agent.env[0].name=BERTH_NVML_LIB,agent.env[0].value={}",
        nvml.path().display(),
        nvml.library()
    );
    kube.install(&format!("--set '{driver},jobs.envFrom[0].secretRef.name=lab' {SHARED}"));
    Some(kube)
}

/// Gives the job's id and its Pod, once it runs.
fn start(kube: &Kubernetes, flags: &str) -> (String, String) {
    let id = kube.ok(&format!("rm -f pod; ctl submit {flags} --run 'trap \"echo stopped; exit 1\" TERM; echo $BERTH_POD > /shared/pod; sleep 600 & wait'"));
    (id, kube.shell.await_line("pod"))
}

fn reason_at_the_end(kube: &Kubernetes, id: &str) -> String {
    let job = kube.json(&format!("ctl wait {id} || true; ctl show {id} --json"));
    format!("{}: {}", job["state"].as_str().unwrap(), job["reason"].as_str().unwrap())
}

#[test]
fn a_pod_has_its_gpus_volumes_and_secrets_and_is_measured() {
    let nvml = FakeNvml::new(4);
    let Some(kube) = on_nvml(&nvml) else { return };
    let (id, pod) = start(&kube, "--gpus 2 --gpu-ids 1,3 --power-limit 200 --cpus 0.5 --memory 256M --secret HOME");
    let spec = kube.json(&format!("kubectl get pod {pod} -o json"))["spec"].clone();
    assert_has(
        &spec,
        &format!(r#""NVIDIA_VISIBLE_DEVICES","value":"{},{}""#, nvml.get(1, "uuid"), nvml.get(3, "uuid")),
    );
    assert_has(&spec, r#""limits":{"cpu":"500m","memory":"256Mi"}"#);
    assert_has(&spec, r#""runtimeClassName":"nvidia""#);
    assert!(!spec.to_string().contains("sleep 600") && !spec.to_string().contains("HOME"), "{spec}");
    assert_eq!(nvml.get(3, "limit_mw"), "200000");
    let inside = kube.ok(&format!("echo typed | ctl exec {id} -- sh -c 'cat; echo $BERTH_GPU_IDS / $CUDA_VISIBLE_DEVICES $FROM_CHART; echo $BERTH_POD'"));
    assert_eq!(inside, format!("typed\n1 3 / 0,1 yes\n{pod}"));
    kube.ok(&format!("ctl cancel {id}"));
    assert_has(reason_at_the_end(&kube, &id), "cancelled");
    assert_eq!(
        (kube.ok(&format!("ctl logs {id}")), nvml.get(3, "limit_mw")),
        ("stopped".to_owned(), "350000".to_owned())
    );

    // BusyBox's image has no libc, and the client's has bash.
    kube.shell.write(
        "job.yaml",
        r#"sweep: {n: [1, 2]}
secrets: [HF_TOKEN]
sync: true
server:
  image: localhost/busybox:sandbox
  run: test ! -e /lib; echo $BERTH_POD > index.html; httpd -f -p 127.0.0.1:$BERTH_PORT
  ready: http://127.0.0.1:$BERTH_PORT/
  reset: echo reset >> /shared/resets
  per: []
run: |
  wget -qO- 127.0.0.1:$BERTH_PORT >> /shared/servers
  echo "$HF_TOKEN $MODEL $(cat synced) score $n"; sleep 1; echo '{"file": 5}' > $BERTH_OUTPUT_DIR/metrics.json
metrics: {score: 'score (\d)'}"#,
    );
    let rows = kube.json("mkdir code; cd code; echo here > synced; HF_TOKEN=hf_secret MODEL=llama ctl submit -f ../job.yaml --wait --json");
    let rows = rows.as_array().unwrap();
    assert_eq!([column(rows, "/metrics/score"), column(rows, "/metrics/file")], ["1 2", "5 5"]);
    for row in rows {
        let [joules, seconds] = ["energy_j", "duration_s"].map(|name| row["metrics"][name].as_f64().unwrap());
        assert!(seconds >= 1.0 && (joules / seconds / 50.0 - 1.0).abs() < 0.2, "{row}");
    }
    assert_eq!(
        kube.ok("ctl logs 2.2; uniq -c servers | awk '{print $1}'; cat resets"),
        "*** llama here score 2\n2\nreset"
    );

    kube.ok(crate::load::CGI_SERVER);
    let server = "server: {image: 'localhost/busybox:sandbox', run: httpd -f -h /shared/www -p 127.0.0.1:$BERTH_PORT}";
    kube.shell.write("job.yaml", &format!("{server}\n{}", crate::load::CGI_LOAD));
    assert_eq!(kube.json("ctl submit -f job.yaml --wait --json")[0]["metrics"]["completed"], 3);

    kube.ok("ctl users add ann --unix 4242 > ann; mkdir -m 700 closed; mkdir closed/inner");
    let as_ann = |flags: &str| kube.run(&format!("BERTH_TOKEN=$(< ann) ctl submit --follow --image $IMAGE {flags}"));
    let own = "id -u; grep CapBnd /proc/self/status; touch $BERTH_OUTPUT_DIR/x ~/y; ls /.berth/agent; ls /data/closed || ls /proc/1/fd || echo no";
    let outcome = as_ann(&format!("--mount /shared:/data --run '{own}' 2>&1 | grep -v denied"));
    assert_has(outcome.stdout, "4242\nCapBnd:\t0000000000000000\nsocket\nno\n");
    for path in ["/etc", "/shared/closed/inner"] {
        assert_has(as_ann(&format!("--mount {path}:/x -- ls")).stderr, "`jobs.volumeMounts` (/dev/shm, /shared)");
    }
    assert_eq!(
        kube.ok("ctl submit --follow --image $IMAGE --mount /shared/closed:/a --mount $PWD/closed:/b:ro --run 'ls /a; ls /b'"),
        "inner\ninner"
    );
    assert_has(
        kube.run("ctl submit --follow --image $IMAGE --mount /missing:/a -- ls").stderr,
        "the node has no such file",
    );

    let Some(terminal) = Terminal::open(&kube.shell) else { return };
    terminal.enter(&Kubernetes::on_the_node("ctl shell -- sh"));
    terminal.await_text("/ #");
    terminal.enter("stty size; echo gpus $BERTH_GPU_COUNT; exit");
    terminal.await_text("gpus 1");
    wait_until("every job's Pod is gone", || kube.pods("job").is_empty());
}

#[test]
fn a_pod_that_fails_says_why_and_a_fenced_one_stops_by_itself() {
    let nvml = FakeNvml::new(1);
    let Some(kube) = on_nvml(&nvml) else { return };
    let fails = |flags: &str| reason_at_the_end(&kube, &kube.ok(&format!("ctl submit {flags}")));
    assert_has(fails("--image Not/Valid -- ls"), "failed: its Pod can't pull the image Not/Valid");
    assert_has(fails("--memory 64M --run 'tail /dev/zero'"), "out of memory");
    assert_has(fails("--timeout 1s -- sleep 600"), "timed_out");
    assert_has(fails("-- nothing"), "can't run `nothing`");

    // Each takes most of the node, on which the kubelet counts the last one for a moment longer.
    kube.ok("ctl submit --wait --sweep n=1,2,3 --cpus $(($(nproc) - 1)).5 -- true");
    kube.ok("kubectl create quota full --hard pods=0");
    kube.await_output("kubectl get quota full -o 'jsonpath={.status.hard}'", "pods");
    let id = kube.ok("ctl submit -- true");
    kube.await_output(&format!("ctl show {id}"), "exceeded quota");
    kube.ok(&format!("kubectl delete quota full; ctl wait {id}"));

    let (id, _) = start(&kube, "");
    kube.ok("kubectl drain sandbox --delete-emptydir-data --pod-selector berth/job; kubectl uncordon sandbox");
    assert_has(reason_at_the_end(&kube, &id), "lost: its Pod was evicted");
    assert_eq!(kube.ok(&format!("ctl logs {id}")), "stopped");

    let (id, pod) = start(&kube, "--sweep n=1");
    kube.ok(&format!("rm pod; kubectl delete pod {pod} --force --grace-period 0"));
    assert_ne!(kube.shell.await_line("pod"), pod);
    assert_has(kube.ok(&format!("ctl show {id}.1; ctl cancel {id}")), "its Pod was deleted");

    let server = "trap 'rm /shared/up' TERM; echo $BERTH_POD | tee /shared/up; sleep 600 & wait $! || sleep 600";
    let run =
        "[ $BERTH_ATTEMPT = 2 ] || { echo > /shared/client; while [ -e /shared/up ]; do sleep 0.1; done; false; }";
    kube.shell.write(
        "job.yaml",
        &format!("sweep: {{n: 1}}\nstop_grace: 3s\nserver: {{run: \"{server}\", ready: berth}}\nrun: \"{run}\""),
    );
    let id = kube.ok("ctl submit -f job.yaml");
    kube.shell.await_line("client");
    kube.ok(&format!("kubectl delete pod $(< up); ctl wait {id}"));

    let (id, pod) = start(&kube, "--requeue-after 6s");
    kube.ok(r#"rm pod; kubectl patch daemonset berth-agent -p '{"spec": {"template": {"spec": {"nodeSelector": {"away": "yes"}}}}}'"#);
    kube.await_output(&format!("kubectl get pod {pod}"), "Completed");
    kube.ok("kubectl label node sandbox away=yes");
    assert_ne!(kube.shell.await_line("pod"), pod);
    assert_has(kube.ok(&format!("ctl show {id}; ctl cancel {id}")), "requeue_after");

    kube.ok(&format!("ctl wait {id} || true; kubectl cordon sandbox"));
    let id = kube.ok("ctl submit -- true");
    kube.await_output(&format!("ctl show {id}"), "is cordoned in Kubernetes");
    kube.ok(&format!("kubectl uncordon sandbox; ctl wait {id}"));
    wait_until("every job's Pod is gone", || kube.pods("job").is_empty());
}

#[test]
fn a_pod_waits_for_what_kubernetes_can_still_mend_and_no_longer() {
    let Some(kube) = Kubernetes::start() else { return };
    kube.add_volume("data", "ReadWriteOnce");
    kube.install("--set agent.simulateGpus=4");
    // It takes a minute to fail, so the rest happens meanwhile.
    let never = kube.ok("ctl submit --image localhost:1/none:1 -- ls");
    let late = kube.ok("ctl submit --image localhost:1/late:1 -- ls");
    kube.await_output(&format!("ctl show {late}"), "tries again, since its Pod can't pull the image");
    kube.ok(&format!("ctr images tag localhost/busybox:sandbox localhost:1/late:1; ctl wait {late}"));
    assert_eq!(kube.json(&format!("ctl show {late} --json"))["attempts"].as_array().unwrap().len(), 1);

    let empty_registry = "busybox httpd -f -p 127.0.0.1:5000 -h bin";
    let _registry = kube.shell.spawn("registry.log", &Kubernetes::on_the_node(empty_registry));
    kube.await_output("curl -s 127.0.0.1:5000/v2/", "404");
    let typo = kube.ok("ctl submit --image localhost:5000/typo:1 -- ls");
    assert_has(reason_at_the_end(&kube, &typo), "typo:1: not found");
    assert_eq!(kube.json(&format!("ctl show {never} --json"))["state"], "running");

    kube.ok("kubectl taint node sandbox repair=yes:NoSchedule nvidia.com/gpu=yes:NoSchedule");
    let id = kube.ok("ctl submit -- true");
    kube.await_output(&format!("ctl show {id}"), "has the taint repair:NoSchedule");
    kube.ok(&format!("kubectl taint node sandbox repair-; ctl wait {id}; kubectl taint node sandbox nvidia.com/gpu-"));

    kube.apply("{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: late}, provisioner: kubernetes.io/no-provisioner, volumeBindingMode: WaitForFirstConsumer}");
    kube.add_volume("models", "ReadWriteOnce");
    kube.ok(r#"echo weights > ../models/llama; kubectl patch pv models -p '{"spec": {"storageClassName": "late"}}'"#);
    kube.apply("{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: models}, spec: {storageClassName: late, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}");
    kube.shell.write(
        "lab.yaml",
        "jobs:
  volumes: [{name: models, persistentVolumeClaim: {claimName: models}}]
  volumeMounts: [{name: models, mountPath: /models}]",
    );
    kube.ok("helm upgrade berth $CHART --reuse-values -f lab.yaml");
    assert_eq!(kube.ok("ctl submit --follow -- cat /models/llama"), "weights");

    kube.ok("helm upgrade berth $CHART --reuse-values --set jobs.resources.requests.memory=1Pi");
    assert_has(
        reason_at_the_end(&kube, &kube.ok("ctl submit -- true")),
        "could never fit the node: it requests 1Pi of memory",
    );
    assert_has(reason_at_the_end(&kube, &never), "failed: its Pod can't pull the image localhost:1/none:1");
}

#[test]
fn shared_gpus_are_claimed_without_the_network_cards_and_a_wipe_leaves_no_pod_behind() {
    let Some(python) = installed("python/bin/python") else { return };
    let Some(kube) = Kubernetes::start() else { return };
    kube.add_volume("data", "ReadWriteOnce");
    let plugin = format!("{} {}/tests/device_plugin.py nvidia.com/gpu 4", python.display(), repository().display());
    let _plugin = kube.shell.spawn("plugin.log", &Kubernetes::on_the_node(&plugin));
    kube.ok(
        r#"kubectl patch node sandbox --subresource status -p '{"status": {"capacity": {"nvidia.com/hostdev": "2"}}}'"#,
    );
    kube.install(&format!("--set agent.simulateGpus=2 {SHARED}"));
    for resource in [r#""nvidia.com/gpu":"4""#, r#""nvidia.com/hostdev":"2""#] {
        kube.await_output("kubectl get node sandbox -o 'jsonpath={.status.allocatable}'", resource);
    }

    let id = kube.ok("touch broken; ctl submit --run 'echo > /shared/begun; sleep 600'");
    kube.await_output("ctl nodes", "the plugin is broken");
    assert!(!kube.shell.path("begun").exists());
    kube.ok("rm broken");
    kube.shell.await_line("begun");
    let (claim, job) = (kube.pods("claim"), kube.pods("job"));
    let spec =
        kube.json(&format!("kubectl wait --for condition=Ready pod/{claim} >&2; kubectl get pod {claim} -o json"));
    let limits = spec["spec"]["containers"].as_array().unwrap().iter().map(|it| it["resources"]["limits"].to_string());
    assert_eq!(Vec::from_iter(limits), [r#"{"nvidia.com/gpu":"1"}"#; 4]);

    kube.ok("rm -r /var/lib/berth/lab/berth/*; kubectl delete pod -l app.kubernetes.io/component=agent");
    wait_until("the earlier Pods are gone", || {
        let pods = kube.ok("kubectl get pods -o name");
        !pods.contains(&claim) && !pods.contains(&job)
    });
    assert_has(reason_at_the_end(&kube, &id), "lost");
    kube.ok("ctl submit --wait -- true");
}

#[test]
fn berth_and_the_device_plugin_never_give_out_the_same_gpu() {
    let nvml = FakeNvml::new(4);
    let Some(kube) = on_nvml(&nvml) else { return };
    kube.ok(
        r#"kubectl patch node sandbox --subresource status -p '{"status": {"capacity": {"nvidia.com/gpu": "4"}}}'"#,
    );
    kube.await_output("kubectl get node sandbox -o 'jsonpath={.status.allocatable}'", r#""nvidia.com/gpu":"4""#);
    let container = "{name: a, image: 'localhost/busybox:sandbox', command: [sleep, '600'], resources: {limits: {nvidia.com/gpu: 1}}}";
    let spec = format!("{{terminationGracePeriodSeconds: 0, containers: [{container}]}}");
    kube.shell.write(
        "other.yaml",
        &format!("apiVersion: v1\nkind: Pod\nmetadata: {{name: other, namespace: default}}\nspec: {spec}"),
    );
    let other = "kubectl -n default get pod other -o 'jsonpath={.status}'";
    kube.ok("kubectl create -f other.yaml; kubectl -n default wait --for condition=Ready pod/other");

    let id = kube.ok("ctl submit --run 'echo > /shared/begun; until [ -e /shared/go ]; do sleep 0.1; done'");
    kube.await_output("ctl nodes", "Kubernetes has given GPUs of this node to other Pods");
    kube.ok("ctl submit --wait --gpus 0 -- true");
    assert!(!kube.shell.path("begun").exists());
    kube.ok("kubectl delete -f other.yaml");
    kube.shell.await_line("begun");

    kube.ok("kubectl create -f other.yaml");
    kube.await_output(other, "Insufficient nvidia.com/gpu");
    let offer = |count: u32| {
        kube.ok(&format!(r#"kubectl patch node sandbox --subresource status -p '{{"status": {{"capacity": {{"nvidia.com/gpu": "{count}"}}}}}}'"#))
    };
    let claim =
        || kube.ok("kubectl get pods -l app.kubernetes.io/component=claim -o 'jsonpath={.items[*].metadata.uid}'");
    let before = (claim(), offer(5)).0;
    kube.await_output("ctl nodes", "offers more GPUs than were claimed");
    assert_eq!(claim(), before);
    offer(4);
    kube.ok("kubectl delete -f other.yaml; kubectl create -f other.yaml");
    kube.await_output("ctl nodes", "free");
    kube.ok(&format!("touch go; ctl wait {id}"));
    kube.await_output(other, r#""phase":"Running""#);
    wait_until("the claim is gone", || kube.pods("claim").is_empty());
    offer(0);
    kube.await_output("kubectl get node sandbox -o 'jsonpath={.status.allocatable}'", r#""nvidia.com/gpu":"0""#);
    kube.await_output(&format!("ctl show {}", kube.ok("ctl submit -- true")), "the device plugin is down");
}
