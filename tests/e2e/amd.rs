//! AMD and Hygon GPUs, on a fake sysfs tree.

use crate::assert_has;
use berth_tests::Cluster;

/// The topology's order is the reverse of the PCI addresses'. Its nodes 1 and 3 are joined by xGMI.
pub fn cluster(vendor: &str) -> Cluster {
    let mut cluster = Cluster::new(None);
    cluster.ok(&format!(r#"
        mkdir -p sys/class/kfd/kfd/{{proc,topology/nodes/0}} && cd sys/class && echo 0 > kfd/kfd/topology/nodes/0/gpu_id
        for n in 1 2 3 4; do
          node=kfd/kfd/topology/nodes/$n device=drm/renderD$((127 + n))/device
          mkdir -p $node/io_links/{{0,1}} $device/hwmon/hwmon$n
          echo $((1000 + n)) > $node/gpu_id
          printf 'drm_render_minor %s\nlocation_id %s\n' $((127 + n)) $((9000 - n * 256)) > $node/properties
          printf 'type 2\nnode_to 0\n' > $node/io_links/0/properties
          case $n in 1|3) printf 'type 11\nnode_to %s\n' $((4 - n)) > $node/io_links/1/properties;; esac
          (cd $device; echo {vendor} > vendor; echo 'Fake MI210' > product_name; echo $$f$n > unique_id; echo 12 > gpu_busy_percent
           echo $((64 << 30)) > mem_info_vram_total; echo $((10 << 20)) > mem_info_vram_used; cd hwmon/*
           echo 90000000 > power1_average; echo 300000000 | tee power1_cap > power1_cap_max; echo 0 > power1_cap_min)
        done"#));
    let root = cluster.path("sys").display().to_string();
    cluster.add_agent("a", &["--sysfs-root", &root, "--settle", "0"]);
    cluster
}

#[test]
fn indexes_follow_pci_addresses_and_visibility_follows_the_topology() {
    let cluster = cluster("0x1002");
    let run = "echo $BERTH_GPU_IDS / $HIP_VISIBLE_DEVICES $CUDA_VISIBLE_DEVICES ${ROCR_VISIBLE_DEVICES-unset}";
    let seen =
        cluster.ok(&format!("ROCR_VISIBLE_DEVICES=2,3 ctl submit --follow --gpus 2 --interconnect fast --run '{run}'"));
    assert_eq!(seen, "1 3 / 2,0 2,0 unset");
    insta::assert_snapshot!(cluster.ok("ctl nodes"));
}

#[test]
fn hygon_gpus_are_capped_measured_and_seen_to_be_busy() {
    let cluster = cluster("0x1d94");
    let cap = "sys/class/drm/renderD131/device/hwmon/*/power1_cap";
    let rows =
        cluster.results(&cluster.submit(&format!("gpu_ids: [0]\npower_limit: 150\nrun: echo $(cat {cap}); sleep 0.3")));
    assert_eq!(cluster.ok(&format!("ctl logs 1; cat {cap}")), "150000000\n300000000");
    assert_eq!((&rows[0]["metrics"]["avg_power_w"], &rows[0]["power_limit_w"]), (&90.into(), &150.into()));
    assert_has(cluster.fails(2, "ctl submit --gpu-clock 900 -- true"), "allows none");

    cluster.ok("cd sys/class; echo $((2 << 30)) > drm/renderD130/device/mem_info_vram_used; echo > drm/renderD129/device/mem_info_vram_used
                mkdir kfd/kfd/proc/4121; echo 4096 > kfd/kfd/proc/4121/vram_1001; echo 0 > kfd/kfd/proc/4121/vram_1004");
    cluster.await_gpus("free busy unknown busy");
}

#[test]
fn a_partitioned_card_is_out_of_service_and_its_partitions_count_in_the_others_numbers() {
    let mut cluster = cluster("0x1002");
    // The second partition of the card at node 1 has no PCI device, and so no `vendor`. Node 4 is a processor's own GPU.
    cluster.ok("cd sys/class/kfd/kfd/topology/nodes; mv 4 6; mv 3 4; mv 2 3; mkdir 2; echo 1009 > 2/gpu_id
        printf 'drm_render_minor 140\nlocation_id 8745\n' > 2/properties
        echo gfx_target_version 100306 >> 4/properties");
    cluster.await_gpus("unhealthy unhealthy unhealthy unhealthy");
    cluster.agents[0].restart();
    cluster.await_gpus("free free unhealthy");
    assert_has(cluster.gpu_reason(2), "it is partitioned");
    let run = "echo $BERTH_GPU_IDS / $HIP_VISIBLE_DEVICES";
    assert_eq!(cluster.ok(&format!("ctl submit --follow --gpus 2 --run '{run}'")), "0 2 / 4,2");
}
