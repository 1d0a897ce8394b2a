//! Slurm scripts.

use crate::{AWAIT_GO, assert_has, column};
use berth_tests::Cluster;

const TRAIN: &str = r#"#!/bin/bash
#SBATCH --job-name=train
#SBATCH --partition=gpu --account lab   # the site's own
#SBATCH --gres=gpu:4
#SBATCH -c 1
#SBATCH --time=10
#SBATCH --array=0-3
#SBATCH -o logs/%x-%A_%a.out
echo "$BERTH_GPU_COUNT $SLURM_JOB_NAME $SLURM_CPUS_PER_TASK $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT $*"
cd "$SLURM_SUBMIT_DIR"
srun --ntasks=1 -u touch "model_$SLURM_ARRAY_TASK_ID.pt" "id_$SLURM_JOB_ID"
#SBATCH --nodes=2
"#;

#[test]
fn a_script_is_copied_at_submit_and_its_lines_count_however_it_is_started() {
    for how in [
        "train.sbatch x",
        "train.sbatch -- x",
        "-- bash -l train.sbatch x",
        "-- bash train.sbatch x",
        "-- ./train.sbatch x",
        "--run 'bash -eo pipefail train.sbatch</dev/null x'",
    ] {
        let cluster = Cluster::simulated(4);
        cluster.write("train.sbatch", TRAIN);
        cluster.submit(&format!("run: {AWAIT_GO}"));
        assert_has(cluster.fails(0, &format!("SLURM_JOB_ID=99 ctl submit {how}")), "--partition, --account");
        cluster.ok("echo 'exit 1' > train.sbatch; touch go; ctl wait train");
        let lines = Vec::from_iter((0..4).map(|task| format!("4 train 1 2 {task}/4 x"))).join("\n");
        assert_eq!(cluster.ok("cat logs/train-2_[0-3].out"), lines, "{how}");
        assert_eq!(cluster.ok("ctl logs 2.4"), "4 train 1 2 3/4 x");
        assert_eq!(cluster.ok("echo model_*; ls id_* | wc -l"), "model_0.pt model_1.pt model_2.pt model_3.pt\n4");
        assert_has(cluster.ok("ctl show 2 --spec"), "600s");
        cluster.ok("rm model_*; ctl show 2 --spec > again.yaml; ctl submit -f again.yaml --wait; test -e model_3.pt");
    }
}

#[test]
fn flags_win_over_the_lines_and_the_status_and_the_errors_are_the_scripts() {
    let cluster = Cluster::simulated(2);
    let head = "#!/bin/bash\r\n#SBATCH --gpus=8 --output=out --error=err\r\n#SBATCH --dependency=afterany:1\r\n";
    cluster.write(
        "job.sh",
        &format!("{head}false\r\nsleep 600 &\r\necho $SLURM_JOB_ID $BERTH_GPU_COUNT; echo bad >&2; exit 7\r\n"),
    );
    cluster.ok("echo old > out; ctl submit -- false");
    assert_has(cluster.fails(2, "ctl submit job.sh"), "job.sh:2");
    cluster.fails(7, "ctl submit --wait --gpus 2 job.sh");
    assert_eq!(cluster.ok("cat out err; ctl logs 2 | sort"), "2 2\nbad\n2 2\nbad");
}

#[test]
fn what_a_script_prints_as_it_is_stopped_reaches_its_file() {
    let cluster = Cluster::simulated(1);
    cluster.write(
        "a.sbatch",
        "#!/bin/bash\n#SBATCH -o out\ntrap 'echo saved; exit' TERM\necho > started\nsleep 600 & wait\n",
    );
    cluster.ok("ctl submit a.sbatch");
    cluster.await_line("started");
    cluster.ok("ctl cancel 1");
    assert_eq!(
        (column(&cluster.results("1"), "/state").as_str(), cluster.read("out").as_str()),
        ("cancelled", "saved\n")
    );
}

#[test]
fn tasks_read_their_own_files_and_an_edited_script_is_not_reused() {
    let cluster = Cluster::simulated(3);
    let script =
        "#!/bin/bash\n#SBATCH -a 1-3\necho '{\"v\":' $SLURM_ARRAY_TASK_ID } > r_$SLURM_JOB_ID.json; sleep 0.5\n";
    cluster.write("a.sbatch", script);
    let submit = "ctl submit a.sbatch --metric 'v={file: r_*.json}'";
    assert_eq!(column(&cluster.results(&cluster.ok(submit)), "/metrics/v"), "1 2 3");
    assert_has(cluster.fails(0, &format!("{submit} --reuse 1")), "reused 3 of 3");
    let by_id = cluster.ok("ctl submit a.sbatch --metric 'v={file: r_$SLURM_JOB_ID.json}'");
    assert_eq!(column(&cluster.results(&by_id), "/metrics/v"), "1 2 3");
    cluster.write(
        "b.sbatch",
        "#!/bin/bash\n#SBATCH -a 1-3 -o o-%a.json\necho '{\"v\":' $SLURM_ARRAY_TASK_ID }; sleep 0.5\n",
    );
    let rows = cluster.results(&cluster.ok("ctl submit b.sbatch --metric 'v={file: o-*.json}'"));
    assert_eq!(column(&rows, "/metrics/v"), "1 2 3");
    assert_has(cluster.fails(0, &format!("echo true >> a.sbatch; {submit} --reuse 1")), "differ in `run`");
}

#[test]
fn what_would_change_the_run_is_refused_with_the_berth_way() {
    let cluster = Cluster::simulated(1);
    for (line, way) in [
        ("--ntasks=4", "torchrun"),
        ("-N 2 --ntasks-per-node=8", "torchrun"),
        ("--constraint=a100", "--gpu-model"),
        ("--time=soon", "HH:MM:SS"),
        ("--dependency=singleton", "afterok:ID"),
        ("--no-such-thing", "ctl submit --help"),
    ] {
        cluster.write("a.sbatch", &format!("#!/bin/bash\n#SBATCH {line}\ntrue\n"));
        let said = cluster.fails(2, "ctl submit a.sbatch");
        assert_has(&said, way);
        assert_has(&said, "a.sbatch:2");
    }
    assert_has(cluster.fails(2, "ctl submit missing.sbatch"), "there is no such script");
    cluster.write("a.sbatch", "#!/bin/bash\nsrun -n 4 true\necho done");
    let outcome = cluster.run("ctl submit --follow a.sbatch");
    assert_eq!(outcome.status, 2);
    assert_has(outcome.stdout, "one task on each node, not 4 on 1");
}

#[test]
fn amounts_mean_what_they_do_to_sbatch() {
    let cluster = Cluster::new(None);
    for (lines, fields) in [
        ("-t 90", "timeout: 5400s"),
        ("--time=1:30", "timeout: 90s"),
        ("--time 2-3", "timeout: 183600s"),
        ("--mem=4000", "memory: 4000MiB"),
        ("--mem-per-cpu=2G\r#SBATCH --cpus-per-gpu=3 --gres=gpu:a100:2", "memory: 12288MiB"),
        ("--gpus-per-node=h100:4", "gpus: 4\ngpu_model: h100"),
        ("-J 'my job' -D /tmp", "name: my job\nworkdir: /tmp"),
        ("--array=1,5-9:2%3", "max_parallel: 3"),
    ] {
        cluster.write("a.sbatch", &format!("#!/bin/bash\r#SBATCH {lines}\rtrue\r"));
        assert_has(cluster.ok("ctl show $(ctl submit --allow-unplaceable a.sbatch) --spec"), fields);
    }
    cluster.write("a.sbatch", "#!/bin/bash\n#SBATCH --cpus-per-gpu=3 -G 1\ntrue");
    assert_has(cluster.ok("ctl show $(ctl submit --allow-unplaceable --gpus 2 a.sbatch) --spec"), "cpus: 6");
    assert_has(cluster.fails(2, ": > a.sbatch; ctl submit a.sbatch"), "the script a.sbatch is empty");
}

const OVER_NODES: &str = r#"#!/bin/bash
#SBATCH --nodes=3 --ntasks-per-node=1 --gres=gpu:2
#SBATCH -o out
hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
echo "script on ${#hosts[@]} of $SLURM_NNODES"
mkdir -p work; cd work
export MASTER_ADDR=${hosts[0]} MINE=set
srun --kill-on-bad-exit=1 bash -c 'echo task $SLURM_PROCID $SLURM_NODEID of $SLURM_NTASKS: $BERTH_NODE $BERTH_GPU_COUNT $MINE ${PWD##*/}' | sort
srun -N 1 -n 1 -w "${hosts[2]}" bash -c 'echo alone on $BERTH_NODE'
srun bash -c 'echo $$ > pid$SLURM_PROCID; [ $SLURM_PROCID = 1 ] || exec sleep 600; until [ -s pid0 -a -s pid2 ]; do sleep 0.02; done; exit 5' 2>/dev/null
"#;

#[test]
fn a_script_of_several_nodes_runs_on_the_first_and_srun_reaches_the_others() {
    let mut cluster = Cluster::new(None);
    for (name, host) in [("a", "127.0.0.1"), ("b", "127.0.0.2"), ("c", "127.0.0.3")] {
        cluster.add_agent(name, &["--simulate-gpus", "2", "--advertise", host]);
    }
    cluster.write("train.sbatch", OVER_NODES);
    cluster.fails(5, "ctl submit --wait train.sbatch");
    let tasks =
        ["task 0 0 of 3: a 2 set work", "task 1 1 of 3: b 2 set work", "task 2 2 of 3: c 2 set work"].join("\n");
    assert_eq!(cluster.read("out"), format!("script on 3 of 3\n{tasks}\nalone on c\n"));
    assert!(!berth_tests::is_running(cluster.await_line("work/pid2").parse().unwrap()));
}
