//! `BERTH_CHECKPOINT_DIR`.

use crate::{AWAIT_GO, column};
use berth_tests::Cluster;

#[test]
fn each_point_gets_back_its_own_checkpoint_on_the_same_node_and_on_another() {
    let Some(mut cluster) = Cluster::simulated(1).with_users() else { return };
    cluster.write(
        "job.yaml",
        r#"sweep: {n: [1, 2]}
retries: 1
run: |
  [ -z "$(ls -A "$BERTH_OUTPUT_DIR")" ]
  cd "$BERTH_CHECKPOINT_DIR"; mkdir -p deep
  echo "$n$BERTH_NODE" >> deep/steps; xargs < deep/steps
  [ $BERTH_ATTEMPT = 3 ]"#,
    );
    cluster.ok("ann submit -f job.yaml");
    assert_eq!(column(&cluster.results("1"), "/state"), "failed failed");
    cluster.add_agent("b", &["--simulate-gpus", "1"]);
    cluster.ok("ctl drain a; ann retry 1; ann wait 1");
    assert_eq!(cluster.ok("ann logs 1.1; ann logs 1.2"), "1a 1a 1b\n2a 2a 2b");
}

#[test]
fn what_a_job_saves_when_it_is_preempted_is_there_when_it_goes_on() {
    let cluster = Cluster::simulated(1);
    cluster.submit(&format!(
        r#"preemptible: true
run: |
  trap 'echo step 7 > $BERTH_CHECKPOINT_DIR/state; exit' TERM
  cat $BERTH_CHECKPOINT_DIR/state 2>/dev/null || echo > begun
  {AWAIT_GO}"#
    ));
    cluster.await_line("begun");
    cluster.ok("ctl submit --priority 1 --wait -- touch go; ctl wait 1");
    assert_eq!(cluster.ok("ctl logs 1"), "step 7");
}
