#!/usr/bin/env bash
# Installs duplexrt into a virtual environment at the versions in requirements.lock, with its Debian packages.
# Usage: tools/install.sh [PIP_EXTRAS [APT_PACKAGE...]]    Environment: PYTHON (python3), VENV (.venv)
set -euo pipefail
cd "$(dirname "$0")/.."
extras=${1:-mic}
venv=$(realpath -m "${VENV:-.venv}")

missing_packages=()
for package in g++ make python3-dev python3-venv portaudio19-dev libasound2-plugins "${@:2}"; do
  [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing_packages+=("$package")
done
if ((${#missing_packages[@]})); then
  sudo_command=()
  ((EUID == 0)) || sudo_command=(sudo)
  "${sudo_command[@]}" apt-get update
  "${sudo_command[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "${missing_packages[@]}"
fi

[[ -x $venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$venv"
export PATH=$venv/bin:$PATH
pip install --quiet --constraint requirements.lock pip
pip install --quiet --constraint requirements.lock --group build
rm -rf build/lib.*  # setuptools would package modules left there by an earlier version.
pip install --constraint requirements.lock --no-build-isolation ".[$extras]"
