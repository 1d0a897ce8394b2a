# shellcheck shell=bash
# Runs the copy of a Slurm script. Arguments: the text of srun, of scontrol and of the script, the files for its output
# and its errors (each may be empty), `true` to append to those, and the command, in which the word $BERTH_SCRIPT stands
# for the copy.
srun=$1 scontrol=$2 script=$3 output=$4 error=$5 append=$6
shift 6

own=$(mktemp -d "$BERTH_SCRATCH/slurm.XXXXXX") || exit
export BERTH_SCRIPT=$own/script
printf %s "$script" >"$BERTH_SCRIPT" || exit

# The real ones would look for this job in the site's Slurm.
mkdir "$own/bin" && printf %s "$srun" >"$own/bin/srun" && printf %s "$scontrol" >"$own/bin/scontrol" || exit
chmod +x "$BERTH_SCRIPT" "$own"/bin/* || exit
# Scripts take the first of these for their master's address.
export SLURM_JOB_NODELIST=${BERTH_NODE_ADDRS// /,} SLURM_NODELIST=${BERTH_NODE_ADDRS// /,}
# Scripts print their variables. srun finds the key among those that this shell began with.
unset BERTH_STEPS_KEY
PATH=$own/bin:$PATH
# The functions outlast a login shell, or a module, that sets PATH anew.
# shellcheck disable=SC2329
srun() { "${BERTH_SCRIPT%/*}/bin/srun" "$@"; }
# shellcheck disable=SC2329
scontrol() { "${BERTH_SCRIPT%/*}/bin/scontrol" "$@"; }
export -f srun scontrol

finish() {
  [[ -e $own/bin/refused ]] && exit 2
  exit "$1"
}

command=()
for word; do
  [[ $word == "\$BERTH_SCRIPT" ]] && word=$BERTH_SCRIPT
  command+=("$word")
done
# The script gets the stop signal itself, and what it then prints must still reach its files.
trap : TERM INT HUP QUIT USR1 USR2
if [[ ! $output$error ]]; then
  "${command[@]}"
  finish $?
fi

for file in ${output:+"$output"} ${error:+"$error"}; do
  mkdir -p -- "$(dirname -- "$file")" && : >>"$file" || exit
  [[ $append == true ]] || : >"$file"
done
copy_to() {
  trap '' TERM INT HUP QUIT USR1 USR2
  exec tee -a -- "$1"
}
exec {out}> >(copy_to "${output:-/dev/null}")
copiers=($!)
if [[ $error && $error != "$output" ]]; then
  exec {err}> >(copy_to "$error" {out}>&-)
  copiers+=($!)
else
  exec {err}>&"$out"
fi
"${command[@]}" 1>&"$out" 2>&"$err" {out}>&- {err}>&-
status=$?
exec {out}>&- {err}>&-
# A process that the script has left behind may hold the pipes for good, so this wait has an end.
for _ in {1..200}; do
  kill -0 "${copiers[0]}" 2>/dev/null || kill -0 "${copiers[-1]}" 2>/dev/null || break
  sleep 0.01
done
finish "$status"
