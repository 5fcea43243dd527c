#!/usr/bin/env bash
# The commands that tpu.sh runs on each worker.
set -euo pipefail
mkdir -p ~/retrieval-jax
cd ~/retrieval-jax

is_running() {
  ! flock --nonblock lock true
}

command=$1
shift
if [[ $command =~ ^(install|check|launch)$ ]] && is_running; then
  echo "error: a program is running on $HOSTNAME; terminate it with the command 'stop'." >&2
  exit 1
fi

case $command in
install)
  rm -rf source && mkdir source && tar -xzf ~/source.tar.gz -C source
  # The system's Python may be too old, so uv installs one. ScaNN has no build after 3.13.
  python3 -m pip install --quiet --upgrade --target tools uv
  [[ -d venv ]] || tools/bin/uv venv --quiet --python 3.13 venv
  tools/bin/uv pip install --quiet --python venv --reinstall-package retrieval-jax "./source[tpu]"
  ;;
check)
  venv/bin/python -m retrieval_jax check --json=check.json
  ;;
launch)
  rm -f status && echo "${*@Q}" >arguments
  [[ -z $1 ]] || export TFDS_DATA_DIR=$1
  shift
  exec 9>lock && flock --wait 10 9 # The program inherits this lock, and holds it until it exits.
  # shellcheck disable=SC2016
  setsid bash -c 'cd source; ../venv/bin/python -um "$@" --distributed &
    echo $! >../pid; wait $!; echo "exit $?" >../status' program "$@" </dev/null >>log 2>&1 &
  ;;
runs) # Succeeds if the running program was launched with these arguments.
  is_running && [[ $(cat arguments) == "${*@Q}" ]]
  ;;
stop)
  if is_running; then kill "$(cat pid)" && flock lock true; fi
  ;;
status)
  if is_running; then echo running; else cat status 2>/dev/null || echo idle; fi
  ;;
logs)
  tail -n 100 -F log
  ;;
esac
