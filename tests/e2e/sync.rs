//! Code in, results out.

use crate::{AWAIT_GO, assert_has};
use berth_tests::Cluster;

#[test]
fn a_queued_job_runs_the_directory_as_it_was_and_its_outputs_come_back() {
    let Some(cluster) = Cluster::simulated(1).with_users() else { return };
    cluster.ok(&format!(
        r#"ctl submit --run '{AWAIT_GO}'; mkdir -m 700 code; cd code; mkdir -p .git empty build
        echo 'echo old; find . -mindepth 1 -printf "%p %y %m %u %l\n" | sort; mkdir $BERTH_OUTPUT_DIR/d; echo $n > $BERTH_OUTPUT_DIR/d/n; touch new' > run
        echo build/ > .gitignore; echo '*.bin' > .berthignore; touch .git/HEAD build/a big.bin; chmod 750 run; chmod 644 .*ignore; chmod 755 empty; ln -s run link
        ann submit --sync true --sweep n=1,2 --run ./link; cd ..; rm -r code; touch go; ann wait 2"#
    ));
    let expected = "old\n./.berthignore f 644 berth-ann \n./.gitignore f 644 berth-ann \n./empty d 755 berth-ann \n./link l 777 berth-ann run\n./run f 750 berth-ann";
    assert_eq!([cluster.ok("ann logs 2.1"), cluster.ok("ann logs 2.2")], [expected; 2]);
    assert_eq!(cluster.ok("ann pull 2; cat outputs-2/*/d/n"), "outputs-2/1\noutputs-2/2\n1\n2");
}

#[test]
fn equal_contents_are_stored_once() {
    let cluster = Cluster::simulated(1);
    let stored = |change: &str| {
        cluster.ok(&format!("mkdir -p code; cd code; {change}; ctl submit --sync true --wait -- test -s data >&2; find ../../controller -type f -size +900k -path '*snapshot*' | wc -l"))
    };
    let counts = ["head -c 1M /dev/urandom > data", "touch data", "echo >> data"].map(stored);
    assert_eq!(counts, ["1", "1", "2"]);
}

#[test]
fn a_directory_over_the_limit_is_refused_and_names_its_largest_files() {
    let cluster = Cluster::simulated(1);
    let said = cluster.fails(2, "truncate -s 200M weights; truncate -s 100M data; ctl submit --sync true -- true");
    for part in ["over the limit of 256", "weights\n", "data\n", ".berthignore"] {
        assert_has(&said, part);
    }
    assert_eq!(cluster.ok("echo weights > .berthignore; rm data; ctl submit --sync true -- true"), "1");
}
