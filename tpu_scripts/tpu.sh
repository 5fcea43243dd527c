#!/usr/bin/env bash
# Manages a Cloud TPU from your own machine. docs/tpu.md has examples.
set -euo pipefail

exit_with_usage() {
  cat >&2 <<'END'
usage: tpu.sh --name=NAME --zone=ZONE [--project=ID] [--type=v5e-8] [--spot]
              [--tfds-data-dir=gs://BUCKET/DIRECTORY] [--dry-run] COMMAND

  create              create the TPU; with --spot, as a queued resource
  install             copy this checkout's tracked files to all workers, and install them
  check               test and benchmark each worker's chips, before a long run
  launch MODULE ARGS  start `python -m MODULE ARGS --distributed` on all workers, detached
  logs                follow the workers' output
  run MODULE ARGS     create, install and launch, again after each preemption, until MODULE exits
  stop                make the program save a checkpoint and exit
  delete              delete the TPU
END
  exit 2
}

exit_with_error() {
  echo "error: $*" >&2
  exit 1
}

name=''
zone=''
accelerator_type=''
spot=''
dry_run=''
tfds_directory=''
location_flags=()
poll_seconds=${TPU_POLL_SECONDS:-60}
max_failures=3
script_directory=$(cd "$(dirname "$0")" && pwd)
while [[ ${1:-} == --* ]]; do
  value=${1#*=}
  case $1 in
  --name=*) name=$value ;;
  --zone=*) zone=$value && location_flags+=("$1") ;;
  --project=*) location_flags+=("$1") ;;
  --type=*) accelerator_type=${value/v5e/v5litepod} ;;
  --tfds-data-dir=*) tfds_directory=$value ;;
  --spot) spot=yes ;;
  --dry-run) dry_run=yes ;;
  *) exit_with_usage ;;
  esac
  shift
done
[[ $name && $zone && $# -gt 0 ]] || exit_with_usage

run_gcloud() {
  local command=(compute tpus "$@" "${location_flags[@]}" --quiet)
  [[ $2 == create ]] && command=(alpha "${command[@]}") # Only that track has autocheckpoint.
  command=(gcloud "${command[@]}")
  if [[ $dry_run ]]; then
    printf '%q ' "${command[@]}" >&2 && echo >&2
  else
    "${command[@]}"
  fi
}

# The arguments are quoted once, because the worker's shell parses them once.
run_on_workers() {
  local workers=$1 quoted_command
  shift
  printf -v quoted_command '%q ' bash worker.sh "$@"
  run_gcloud tpu-vm ssh "$name" --worker="$workers" --command="$quoted_command"
}

get_runtime_version() {
  case $accelerator_type in
  v[234]-*) echo tpu-ubuntu2204-base ;;
  v5litepod-*) echo v2-alpha-tpuv5-lite ;;
  v5p-*) echo v2-alpha-tpuv5 ;;
  v6e-*) echo v2-alpha-tpuv6e ;;
  *) exit_with_error "--type must be like v2-8, v4-32, v5e-1, v5p-8 or v6e-8, got '$accelerator_type'." ;;
  esac
}

# Prints nothing if the TPU does not exist, and fails if the query fails.
get_tpu_state() {
  local group=tpu-vm field=state
  [[ $spot ]] && group=queued-resources field=state.state
  run_gcloud "$group" list --format="value(name.basename(),$field)" |
    awk -v name="$name" '$1 == name { print $2 }'
}

# Without autocheckpoint, a maintenance event sends the program no SIGTERM.
create_tpu() {
  local version
  version=$(get_runtime_version) || exit
  if [[ $spot ]]; then
    run_gcloud queued-resources create "$name" --node-id="$name" \
      --accelerator-type="$accelerator_type" --runtime-version="$version" --spot \
      --autocheckpoint-enabled
  else
    run_gcloud tpu-vm create "$name" --accelerator-type="$accelerator_type" --version="$version" \
      --autocheckpoint-enabled
  fi
}

# gcloud copies to several workers only if its key is in an ssh-agent. The first ssh creates the key.
add_key_to_agent() {
  run_gcloud tpu-vm ssh "$name" --worker=0 --command=true || return
  [[ $dry_run ]] && return
  local key=~/.ssh/google_compute_engine
  ssh-add -T "$key.pub" 2>/dev/null || { eval "$(ssh-agent -s)" >/dev/null && ssh-add -q "$key"; }
}

install_source() (
  unset SSH_AGENT_PID # It is set again only if add_key_to_agent starts an agent.
  temporary_directory=$(mktemp -d)
  archive=$temporary_directory/source.tar.gz
  trap 'rm -r "$temporary_directory"; [[ -z ${SSH_AGENT_PID:-} ]] || ssh-agent -k >/dev/null' EXIT
  add_key_to_agent &&
    cd "$script_directory/.." &&
    git ls-files -z | tar --null -T - -czf "$archive" &&
    run_gcloud tpu-vm scp "$archive" "$script_directory/worker.sh" "$name:" --worker=all &&
    run_on_workers all install
)

launch_program() {
  [[ $# -gt 0 ]] || exit_with_usage
  run_on_workers all launch "$tfds_directory" "$@"
}

delete_tpu() {
  if [[ $spot ]]; then
    run_gcloud queued-resources delete "$name" --force
  else
    run_gcloud tpu-vm delete "$name"
  fi
}

# Polls the workers once, and restarts an interrupted program. Exits if it has finished or failed.
poll_program() {
  local statuses
  statuses=$(run_on_workers all status) || return 0 # The workers may be shutting down.
  if grep -qx running <<<"$statuses"; then
    failure_count=0
  elif grep -qx 'exit 143' <<<"$statuses"; then
    launch_program "$@" || true
  elif grep -qx 'exit [1-9][0-9]*' <<<"$statuses"; then
    # A preemption looks like a failure until gcloud reports it.
    ((++failure_count < max_failures)) ||
      exit_with_error "the program failed; see the command 'logs'. TPU $name is still allocated."
  elif grep -qx idle <<<"$statuses"; then
    launch_program "$@" || true
  else
    echo "The program has finished. TPU $name is still allocated; free it with the command 'delete'."
    exit 0
  fi
}

supervise_program() {
  local state is_installed='' failure_count=0
  get_runtime_version >/dev/null
  [[ " $*" == *" --workdir=gs://"* ]] ||
    exit_with_error "a preempted TPU loses its disk; pass the program --workdir=gs://BUCKET/DIRECTORY."
  if [[ $dry_run ]]; then
    create_tpu && install_source && launch_program "$@"
    return
  fi
  get_tpu_state >/dev/null
  while true; do
    state=$(get_tpu_state) || state=UNKNOWN
    echo "$(date +%T) $name is ${state:-absent}."
    case $state in
    '')
      is_installed=''
      failure_count=0
      create_tpu
      ;;
    SUSPENDED | FAILED | PREEMPTED | TERMINATED)
      is_installed=''
      failure_count=0
      delete_tpu || true
      ;;
    ACTIVE | READY)
      if [[ $is_installed ]] || run_on_workers 0 runs "$tfds_directory" "$@" 2>/dev/null; then
        is_installed=yes
        poll_program "$@"
      elif install_source && launch_program "$@"; then
        is_installed=yes
        failure_count=0
      else
        ((++failure_count < max_failures)) ||
          exit_with_error "worker setup failed $max_failures times. TPU $name is still allocated."
      fi
      ;;
    esac
    sleep "$poll_seconds"
  done
}

subcommand=$1
shift
[[ $# -eq 0 || ! $subcommand =~ ^(create|install|delete)$ ]] || exit_with_usage
case $subcommand in
create) create_tpu ;;
install) install_source ;;
delete) delete_tpu ;;
launch) launch_program "$@" ;;
run) supervise_program "$@" ;;
logs) run_on_workers all logs ;; # JAX chooses which host logs, and it need not be worker 0.
check | stop) run_on_workers all "$subcommand" ;;
*) exit_with_usage ;;
esac
