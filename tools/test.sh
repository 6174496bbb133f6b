#!/usr/bin/env bash
# Installs what the tests need, then lints and tests. Any arguments go to pytest, in place of the whole suite.
# With QUICK_PYTHON set, the quick tests run on that Python, in an environment that has no PyTorch.
set -euo pipefail
cd "$(dirname "$0")/.."
export VENV=${VENV:-.venv} DUPLEXRT_WERROR=1
bin=$VENV/bin quick=$VENV

# uv installs this many packages much faster than pip.
install_extras() {
  [[ -x $VENV/bin/pip ]] || "${PYTHON:-python3}" -m venv "$VENV"
  "$VENV/bin/pip" install --quiet --disable-pip-version-check --constraint requirements.lock uv
  "$VENV/bin/uv" pip install --quiet --python "$VENV/bin/python" --constraint requirements.lock \
    -r pyproject.toml --group build "${@/#/--extra=}"
}

install_quick() {
  export VENV=$quick PYTHON=$QUICK_PYTHON CUDACXX=none
  install_extras brain test
  tools/install.sh mic
}

# The brain's tests use real servers, and skip if there is no micromamba to install them.
install_peers() {
  command -v micromamba >/dev/null || return 0
  [[ -x $peers/bin/node ]] || micromamba create -q -y -p "$peers" -c conda-forge 'llama.cpp=*=cpu*' nodejs=24
  [[ -x $peers/bin/codex-acp ]] || npm install --global --prefix "$peers" @agentclientprotocol/codex-acp@2.14.1
}

run_linters() {
  "$bin/ruff" check
  "$bin/ruff" format --check
  "$bin/mypy"
  find kernels bindings tests tools -regex '.*\.\(h\|cpp\|cu\)' -exec "$bin/clang-format" --dry-run -Werror {} +
}

# Buffers the job's output until it exits, so that concurrent jobs do not interleave.
start_job() { { "$@" 2>&1 | tac | tac; } & jobs+=($!); }
wait_for_jobs() {
  local status=0
  for job in "${jobs[@]}"; do wait "$job" || status=1; done
  jobs=()
  return $status
}
jobs=()

peers=$(realpath -m "$VENV")/peers
export PATH=$peers/bin:$PATH OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
install_extras brain test lint checkpoints reference clients
start_job install_peers
start_job run_linters
tools/install.sh mic git systemd openssl chromium pulseaudio pulseaudio-utils jackd2 g++-aarch64-linux-gnu qemu-user
wait_for_jobs

if [[ ${QUICK_PYTHON:-} ]]; then
  quick=$VENV/quick
  start_job install_quick
fi
start_job "$bin/duplexrt" export
start_job "$bin/duplexrt" export --target tensorrt
wait_for_jobs
(($#)) && exec "$bin/pytest" "$@"

# Real-time tests mostly sleep, so they run at normal priority and the CPU-bound tests run beside them under nice.
run_cpu_bound_tests() {
  local status=0
  nice "$bin/pytest" -n 2 -m 'slow and not real_time' --ignore=tests/clients || status=1
  nice "$quick/bin/pytest" -n 2 -m 'not slow and not real_time' --ignore=tests/{clients,families,gpu,reference} || status=1
  return $status
}
start_job "$bin/pytest" -m 'real_time and not alone' --ignore=tests/{families,gpu,reference}
start_job run_cpu_bound_tests
wait_for_jobs
"$bin/pytest" -m alone tests/audio/test_devices.py
