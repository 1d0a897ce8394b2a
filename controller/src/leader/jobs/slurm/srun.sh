#!/usr/bin/env bash
# Runs a command once on each of the job's nodes, or on those that are asked for.

# Scripts seldom stop at an error, so the refusal is also left for the job's end.
refuse() {
  echo "srun: $1" | tee "${0%/*}/refused" >&2
  exit 2
}

read -ra hosts <<<"$BERTH_NODE_ADDRS"
read -ra addresses <<<"${BERTH_STEPS_ADDRS-}"
tasks='' nodes='' wanted='' all_gpus='' skipped=0 labels=false stops_all=true
while (($#)); do
  each=1 gpus=$BERTH_GPU_COUNT
  case $1 in
  --) shift && break ;;
  -n | --ntasks) tasks=$2 && shift ;;
  -N | --nodes) nodes=$2 && shift ;;
  -w | --nodelist) wanted=$2 && shift ;;
  -r | --relative) skipped=$2 && shift ;;
  --ntasks-per-node) each=$2 && shift ;;
  --ntasks=* | -n*) tasks=${1##*[n=]} ;;
  --nodes=* | -N*) nodes=${1##*[N=]} ;;
  --nodelist=*) wanted=${1#*=} ;;
  -w*) wanted=${1#-w} ;;
  --relative=* | -r*) skipped=${1##*[r=]} ;;
  --ntasks-per-node=*) each=${1#*=} ;;
  -G | --gpus) all_gpus=${2##*:} && shift ;;
  -G* | --gpus=*) all_gpus=${1##*[G=:]} ;;
  --gres | --gpus-per-node | --gpus-per-task) gpus=${2##*:} && shift ;;
  --gres=* | --gpus-per-*=*) gpus=${1##*[=:]} ;;
  -l | --label) labels=true ;;
  -K0 | --kill-on-bad-exit=0) stops_all=false ;;
  -c | -J | -p | -A | -t | -W | --cpus-per-task | --mem | --job-name | --partition | --account | --time | --mpi | \
    --cpu[-_]bind | --jobid | --wait) shift ;;
  -c* | -J* | -p* | -A* | -t* | -K* | -W* | -u | -v | -Q | --cpus-per-*=* | --mem*=* | --job-name=* | --partition=* | \
    --account=* | --time=* | --mpi=* | --cpu[-_]bind=* | --jobid=* | --wait=* | --export=ALL | --kill-on-bad-exit* | \
    --unbuffered | --verbose | --quiet | --overlap) ;;
  -*) refuse "Berth can't do what $1 asks for: remove it" ;;
  *) break ;;
  esac
  [[ $each == 1 ]] || refuse "Berth runs one task on each node, not $each: use torchrun or mpirun, or --array"
  [[ $gpus == "$BERTH_GPU_COUNT" ]] || refuse "a step gets all of the job's GPUs, not $gpus: use --array"
  shift
done
(($#)) || refuse "there is no command"

ranks=()
for host in ${wanted//,/ }; do
  [[ $host == "$BERTH_NODE" ]] && host=${hosts[0]}
  for rank in "${!hosts[@]}" none; do
    [[ $rank == none ]] && refuse "$host isn't among the job's nodes, which are $SLURM_JOB_NODELIST"
    [[ ${hosts[rank]} == "$host" ]] && ranks+=("$rank") && break
  done
done
count=${nodes%%-*}
count=${count:-${tasks:-${wanted:+${#ranks[@]}}}}
count=${count:-$((${#hosts[@]} - skipped))}
[[ $count =~ ^[1-9][0-9]*$ ]] || refuse "$count isn't a number of tasks or nodes"
if [[ ${tasks:-$count} != "$count" ]] || ((count + skipped > ${#hosts[@]})); then
  refuse "Berth runs one task on each node, not ${tasks:-$count} on ${#hosts[@]}: use torchrun or mpirun, or --array"
fi
[[ ${all_gpus:-$((count * BERTH_GPU_COUNT))} == $((count * BERTH_GPU_COUNT)) ]] ||
  refuse "a step gets all of the job's GPUs, not $all_gpus: use --array"
for ((rank = skipped; ${#ranks[@]} < count; rank++)); do
  [[ " ${ranks[*]} " == *" $rank "* ]] || ranks+=("$rank")
done

mapfile -t send <<<"${BERTH_STEPS_SEND-}"
names=()
for rank in "${ranks[@]}"; do names+=("${hosts[rank]}"); done

# It takes the place of its shell.
run_task() {
  local task=$1 rank=${ranks[$1]}
  shift
  export SLURM_PROCID=$task SLURM_NODEID=$task SLURM_LOCALID=0
  if ((${#hosts[@]} > 1)); then
    SLURM_STEP_NODELIST=$(IFS=, && echo "${names[*]}")
    export SLURM_STEP_NODELIST SLURM_NTASKS=${#ranks[@]} SLURM_STEP_NUM_NODES=${#ranks[@]}
  fi
  ((rank == 0)) && exec "$@"
  exec "${send[@]}" "${addresses[rank]}" "$@"
}

((${#ranks[@]} == 1)) && run_task 0 "$@"

# Each task gets a process group, and none of them ignores SIGINT.
set -m
pids=()
for task in "${!ranks[@]}"; do
  if $labels; then
    run_task "$task" "$@" > >(sed -u "s/^/$task: /") 2> >(sed -u "s/^/$task: /" >&2) </dev/null &
  else
    run_task "$task" "$@" </dev/null &
  fi
  pids+=($!)
done
set +m
stop_all() { kill -- "${pids[@]/#/-}" 2>/dev/null; }
trap stop_all TERM
trap : INT HUP QUIT USR1 USR2

status=0
while ((${#pids[@]})); do
  for task in "${!pids[@]}"; do
    kill -0 "${pids[task]}" 2>/dev/null && continue
    wait "${pids[task]}"
    own=$?
    unset 'pids[task]'
    if ((own && !status)); then
      status=$own
      echo "srun: task $task on ${names[task]} ended with status $own" >&2
      $stops_all && stop_all
    fi
  done
  ((${#pids[@]})) && sleep 0.1
done
exit "$status"
