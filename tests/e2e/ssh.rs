//! `ctl ssh-config`, with OpenSSH at both ends.

use crate::{AWAIT_GO, assert_has, may_unshare};
use berth_tests::{Cluster, FakeNvml, installed};

#[test]
fn ssh_and_scp_get_into_a_job_as_its_account_and_see_its_gpus() {
    let Some(sshd) = installed("ssh/usr/sbin/sshd") else { return };
    let nvml = FakeNvml::new(2);
    let Some(mut cluster) = Cluster::new(None).with_users().filter(|_| may_unshare()) else { return };
    // An sshd that isn't root needs terminals to be of the group `tty`, as they are wherever systemd or Docker mounts them.
    let mount = "mount -t devpts -o newinstance,gid=5,mode=620,ptmxmode=666 devpts /dev/pts; mount --bind /dev/pts/ptmx /dev/ptmx";
    cluster.add_unshared_agent(&[], mount, &["--nvml-lib", &nvml.library()]);
    // The job's account can't reach into the tests' cache.
    cluster.ok(&format!("cp {} bin", sshd.display()));
    cluster
        .ok(&format!("ann submit --gpu-ids 1 --run 'echo $BERTH_GPU_UUIDS $CUDA_VISIBLE_DEVICES > begun; {AWAIT_GO}'"));
    let gpus = cluster.await_line("begun");
    cluster.fails(1, "bob ssh-config 1");
    let token = cluster.variables["ANN"].clone();
    cluster.export("BERTH_TOKEN", token);
    cluster.ok("ctl ssh-config 1 > config");

    let outcome = cluster.run("ssh -F config berth-1 'id -un; echo $BERTH_GPU_UUIDS $CUDA_VISIBLE_DEVICES; exit 3'");
    assert_eq!((outcome.status, outcome.stdout), (3, format!("berth-ann\n{gpus}\n")), "{}", outcome.stderr);
    assert_has(cluster.ok("echo 'tty; echo gpu$BERTH_GPU_IDS; exit' | ssh -tt -F config berth-1"), "gpu1");
    cluster.ok("head -c 1M /dev/urandom > data; scp -O -F config data berth-1:copy; cmp data copy");
    cluster.fails(255, "BERTH_TOKEN=$BOB ssh -F config berth-1 true");
    cluster.ok("touch go; ctl wait 1");
    assert_has(cluster.fails(255, "ssh -F config berth-1 true"), "isn't running");
}
