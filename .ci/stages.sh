# Runs shell functions as timed stages, for .ci/run. It keeps its files in $scratch.
# shellcheck shell=bash disable=SC2154

# No `if` or `||` may test a stage, since the shell would then ignore failures within it.
timed() {
  local start=$SECONDS
  "$1"
  printf '%5d s  %s\n' $((SECONDS - start)) "$1" >>"$scratch/times"
}

in_turn() {
  for stage; do
    echo "== $stage"
    timed "$stage"
  done
}

# Each stage's output is printed whole, and all of them end before a failure is reported.
side_by_side() {
  local -A process
  local failed=()
  for stage; do
    timed "$stage" &>"$scratch/$stage.log" &
    process[$stage]=$!
  done
  for stage; do
    wait "${process[$stage]}" || failed+=("$stage")
    echo "== $stage"
    cat "$scratch/$stage.log"
  done
  if ((${#failed[@]})); then
    echo "failed: ${failed[*]}" >&2
    return 1
  fi
}

print_times() {
  [[ -f $scratch/times ]] && cat "$scratch/times"
  printf '%5d s  in all\n' $SECONDS
}
