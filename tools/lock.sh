#!/usr/bin/env bash
# Regenerates requirements.lock from pyproject.toml, keeping the versions that still fit.
# Usage: tools/lock.sh [--upgrade | --upgrade-package NAME]    It uses the uv that tools/test.sh installs.
set -euo pipefail
cd "$(dirname "$0")/.."
"${VENV:-.venv}/bin/uv" pip compile pyproject.toml --all-extras --group build --group lock --group ort-gpu \
  --universal --python-version 3.10 --no-annotate --custom-compile-command tools/lock.sh --quiet -o requirements.lock "$@"
