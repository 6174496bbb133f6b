#!/usr/bin/env bash
# Replaces onnxruntime with onnxruntime-gpu. Exits with 1, changing nothing, if pip finds no wheel for this machine.
# Environment: VENV (.venv), and PIP_EXTRA_INDEX_URL for a wheel that is not on PyPI
set -euo pipefail
cd "$(dirname "$0")/.."
pip=${VENV:-.venv}/bin/pip
wheel_directory=$(mktemp -d)
trap 'rm -rf "$wheel_directory"' EXIT

"$pip" download --quiet --no-deps --only-binary :all: --constraint requirements.lock --dest "$wheel_directory" \
  'onnxruntime-gpu>=1.23'
# Both distributions install the same files, so neither works unless the other is removed first.
"$pip" uninstall --quiet --yes onnxruntime onnxruntime-gpu
"$pip" install --quiet --no-deps "$wheel_directory"/*.whl
