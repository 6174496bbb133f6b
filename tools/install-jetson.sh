#!/usr/bin/env bash
# Installs duplexrt on JetPack 6.2 or 7, exports the models, builds their engines, and checks them and the microphone.
# Run it as the user who owns the sound devices.
#   --service   also start listening, now and at every boot
#   --no-sound  skip the microphone and speaker check, for a board that has none
#   --packages-only  install the Python packages and stop, for building an image whose base has JetPack
set -euo pipefail
cd "$(dirname "$0")/.."

exit_with_error() {
  echo "install-jetson.sh: $1" >&2
  exit "${2:-1}"
}

install_service=false is_image_build=false doctor_options=()
for option; do
  case $option in
    --service) install_service=true ;;
    --packages-only) is_image_build=true ;;
    --no-sound) doctor_options+=(--no-sound) ;;
    *) exit_with_error "unknown option $option; the options are --service, --no-sound and --packages-only" 2 ;;
  esac
done
$is_image_build || [[ -f ${TEGRA_RELEASE_FILE:-/etc/nv_tegra_release} ]] ||
  exit_with_error "this is not a Jetson; use tools/install.sh"
export VENV PATH=/usr/local/cuda/bin:$PATH PYTHON=${JETPACK_PYTHON:-/usr/bin/python3}
VENV=$(realpath -m "${VENV:-.venv}")
config_directory=${XDG_CONFIG_HOME:-$HOME/.config}
config_path=$config_directory/duplexrt/config.toml

jetpack_packages=()
$is_image_build || jetpack_packages=(nvidia-jetpack python3-libnvinfer)
tools/install.sh mic "${jetpack_packages[@]}"
cuda_major=$(nvcc --version | sed -n 's/.*release \([0-9]*\).*/\1/p')
"$VENV/bin/pip" install --constraint requirements.lock "cupy-cuda${cuda_major}x"

# TensorRT's bindings come only with JetPack. Linking that one package keeps the system's NumPy out of the environment.
# An image is built without the driver's libraries, so there the package can be located but not imported.
tensorrt_import='import tensorrt'
! $is_image_build || tensorrt_import=pass
tensorrt_directory=$("$PYTHON" -c "$tensorrt_import
import importlib.util
print(importlib.util.find_spec('tensorrt').submodule_search_locations[0])") ||
  exit_with_error "$PYTHON cannot import tensorrt (the error is above). If it names libnvdla_compiler.so, run \
\`sudo apt install nvidia-l4t-dla-compiler\`; otherwise reinstall python3-libnvinfer. Then run this script again"
site_packages=$("$VENV/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
ln -sfn "$tensorrt_directory" "$site_packages/tensorrt"

compute=hybrid
if ! tools/install-ort-gpu.sh; then
  compute=tensorrt
  echo "onnxruntime-gpu cannot be installed, so decoders will run on TensorRT; see docs/jetson.md." >&2
fi
! $is_image_build || exit 0

mkdir -p "$(dirname "$config_path")"
[[ -e $config_path ]] || printf '[devices]\ncompute = "%s"\n' "$compute" >"$config_path"
"$VENV/bin/duplexrt" export --config "$config_path"
"$VENV/bin/duplexrt" doctor --config "$config_path" "${doctor_options[@]}" ||
  exit_with_error "duplexrt is installed, but the checks marked FAIL need fixing; its config is $config_path"

if $install_service; then
  unit=$(<tools/duplexrt.service)
  mkdir -p "$config_directory/systemd/user"
  printf '%s\n' "${unit//@VENV@/"$VENV"}" >"$config_directory/systemd/user/duplexrt.service"
  sudo loginctl enable-linger "$USER"
  systemctl --user daemon-reload
  systemctl --user enable duplexrt
  systemctl --user restart duplexrt
fi
echo "Done. To talk: $VENV/bin/duplexrt talk --config $config_path"
