//! The systemd units under a real systemd, and the Compose file in a real Docker engine.

use crate::{AWAIT_GO, assert_has};
use berth_tests::{BerthImage, Shell, binary, free_address, has, has_program, may, repository, wait_until};
use std::process::Command;

/// A user's manager, in a cgroup and with a /run of its own, so that it touches nothing of this machine's.
const MANAGER: &str = r#"set -e
unified=$(findmnt -n -t cgroup2 -o TARGET | head -1)
group=$unified$(sed -n 's/^0:://p' /proc/self/cgroup)/berth-test-$$
mkdir $group; echo $group > group; echo $$ > $group/cgroup.procs
exec unshare --mount --cgroup --pid --fork --kill-child --mount-proc sh -ec '
  mount -t tmpfs tmpfs /run; mkdir -p /run/systemd/system
  umount -l /sys/fs/cgroup; mount -t cgroup2 cgroup2 /sys/fs/cgroup
  mount --bind "$BIN" /usr/local/bin
  /lib/systemd/systemd --user --unit empty.target & wait'
"#;

#[test]
fn under_systemd_both_units_outlast_failed_starts_and_a_job_outlives_their_restarts() {
    let has_systemd = has("systemd", std::path::Path::new("/lib/systemd/systemd").exists());
    if !has_systemd || !may("make namespaces", Command::new("unshare").args(["--mount", "--cgroup", "true"])) {
        return;
    }
    let (mut shell, address) = (Shell::default(), free_address());
    for (name, directory) in [
        ("XDG_RUNTIME_DIR", "run"),
        ("XDG_CONFIG_HOME", "etc"),
        ("XDG_STATE_HOME", "etc"),
        ("SYSTEMD_UNIT_PATH", "units"),
    ] {
        shell.export(name, shell.state(directory).display());
    }
    shell.export("BIN", binary().parent().unwrap().display());
    shell.export("BERTH_ADDR", &address);
    // Only the system's manager can change the user.
    shell.ok(&format!(
        "set -e; cd ..; mkdir -m 700 run; mkdir -p etc/berth units; cp {}/deploy/systemd/* units
        sed -i '/^User=/d; /^ProtectSystem=/d; /^LimitMEMLOCK=/d' units/*.service; for name in empty basic; do echo [Unit] > units/$name.target; done
        echo BERTH_LISTEN=wrong > etc/berth/controller.env
        printf '%s\\n' BERTH_CONTROLLER={address} BERTH_NAME=a BERTH_SIMULATE_GPUS=1 > etc/berth/agent.env",
        repository().display()
    ));
    shell.write("manager", MANAGER);
    let mut manager = shell.spawn("manager.log", "bash manager");
    wait_until("systemd is up", || shell.state("run/systemd/private").exists());
    shell.write(
        "bin/inside",
        &format!("#!/bin/sh\nexec nsenter --target $(pgrep -P {}) --mount --pid \"$@\"", manager.pid()),
    );
    assert_eq!(
        shell.ok(&format!(
            "inside systemd-analyze verify {}/deploy/systemd/* 2>&1 | grep -v 'Failed to create\\|not found' || true",
            repository().display()
        )),
        ""
    );
    // Neither can start yet. By default, systemd would give up after the fifth try.
    shell.ok("inside systemctl --user start berth-controller berth-agent");
    for unit in ["berth-controller", "berth-agent"] {
        let property = |name: &str| shell.ok(&format!("inside systemctl --user show --value -p {name} {unit}"));
        assert_has(property("After"), "remote-fs.target");
        assert_eq!(property("StartLimitIntervalUSec"), "0");
    }
    wait_until("the controller has been started seven times", || {
        shell.ok("inside systemctl --user show --value -p NRestarts berth-controller").parse::<u32>().unwrap() >= 6
    });
    shell.ok(&format!("echo BERTH_LISTEN={address} > ../etc/berth/controller.env"));
    wait_until("the token is written", || shell.state("etc/berth/admin.token").exists());
    shell.export("BERTH_TOKEN", shell.ok("cat ../etc/berth/admin.token"));
    shell.await_node("a", "ready");

    shell.ok(&format!("ctl submit --run 'echo before; echo > begun; {AWAIT_GO}; echo after'"));
    shell.await_line("begun");
    shell.ok("inside systemctl --user restart berth-agent berth-controller; inside systemctl --user stop berth-agent");
    shell.await_node("a", "unreachable");
    shell.ok("inside systemctl --user start berth-agent");
    shell.await_node("a", "ready");
    assert_eq!(shell.ok("touch go; ctl wait 1 && ctl logs 1"), "before\nafter");
    manager.kill();
    wait_until("its cgroup is gone", || shell.run("find $(< group) -depth -type d -exec rmdir {} +").status == 0);
}

#[test]
fn the_compose_file_starts_berth_from_its_image() {
    struct Project(Shell);
    impl Drop for Project {
        fn drop(&mut self) {
            self.0.run("$COMPOSE down --volumes --timeout 0");
        }
    }
    let mut shell = Shell::default();
    let Some(image) = has_program("docker-compose").then(|| BerthImage::build(&shell)).flatten() else { return };
    let deploy = repository().join("deploy");
    shell.export(
        "COMPOSE",
        format!("docker-compose -p berth-test-{} -f {}/compose.yaml", std::process::id(), deploy.display()),
    );
    shell.export("BERTH_IMAGE", &image.0);
    shell.export("BERTH_COMPOSE_PORT", "0");
    let Project(shell) = &Project(shell);
    let mounted = shell.ok(&format!("$COMPOSE config | grep -o '{}/[^:]*'", repository().display()));
    assert!(mounted.lines().filter(|path| std::path::Path::new(path).exists()).count() == 6, "{mounted}");
    // The other services' images would have to be pulled.
    shell.ok("$COMPOSE up -d --no-build agent");
    shell.ok(
        "$COMPOSE exec -T controller cat /var/lib/berth/data/admin.token | ctl login $($COMPOSE port controller 7070)",
    );
    shell.await_node("simulated", "ready");
    assert_has(
        shell.ok(&format!("ctl submit -f {}/../examples/quickstart.yaml --workdir /tmp --wait", deploy.display())),
        "mflop_per_s",
    );
}
