# The programs that the tests need besides Python packages: conda-forge's in .tools, else Debian's.

conda=$(command -v micromamba || command -v mamba || command -v conda || true)

# from_conda_forge NAME [OPTIONS] PACKAGES...
from_conda_forge() {
  local prefix="$root/.tools/$1"
  shift
  [ "$(cat "$prefix/installed" 2>/dev/null)" = "$*" ] && return
  [ -n "$conda" ] || return 1
  rm -rf "$prefix"
  "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2 || return 1
  echo "$*" >"$prefix/installed"
}

from_debian() {
  dpkg --status "$@" >/dev/null 2>&1 && return
  command -v apt-get >/dev/null || { echo "convolt: please install $*" >&2; return 1; }
  local sudo=sudo
  [ "$(id -u)" != 0 ] || sudo=
  $sudo apt-get update -qq >&2 && $sudo apt-get install -qq --yes --no-install-recommends "$@" >&2
}

has_gpu() {
  python -c 'import convolt, sys; sys.exit(all(d.kind in ("software", "cpu") for d in convolt.devices()))'
}

# Lavapipe, the Khronos validation layer and spirv-val. Only conda-forge's lavapipe has matrix units.
install_vulkan() {
  local prefix="$root/.tools/vulkan"
  if from_conda_forge vulkan mesa-lavapipe libvulkan-loader vulkan-validation-layers spirv-tools; then
    export PATH="$PATH:$prefix/bin"
    export LD_LIBRARY_PATH="$prefix/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
    export VK_ADD_LAYER_PATH="$prefix/share/vulkan/explicit_layer.d"
    has_gpu || export VK_DRIVER_FILES=$(echo "$prefix"/share/vulkan/icd.d/lvp_icd.*.json)
  else
    from_debian mesa-vulkan-drivers libvulkan1 vulkan-validationlayers spirv-tools
  fi
  # Lavapipe spends far longer optimising a test's kernels than running them.
  export GALLIVM_PERF=${GALLIVM_PERF-nopt}
}

# ggml itself, as an oracle for the codecs and a peer for the harness. Its tests skip without it.
install_ggml() {
  [ -z "${CONVOLT_GGML:-}" ] || return 0
  if from_conda_forge ggml 'llama.cpp=9222=cpu*'; then export CONVOLT_GGML="$root/.tools/ggml/lib"; fi
}

# FFmpeg's programs judge the videos that convolt writes. Those tests skip without them.
install_ffmpeg() {
  [ -z "${CONVOLT_FFMPEG:-}" ] || return 0
  if from_conda_forge ffmpeg 'ffmpeg=*=gpl*'; then export CONVOLT_FFMPEG="$root/.tools/ffmpeg/bin"; else from_debian ffmpeg || true; fi
}

# timm and spandrel need torchvision, which breaks transformers beside the CPU build of PyTorch.
# So they get a folder of their own, and tests/support/oracles.py runs them in a process of their own.
install_oracles() {
  local folder="$root/.tools/oracles" wanted="torchvision==0.28.0 timm==1.0.32 spandrel==0.4.2 einops scipy rapidocr-onnxruntime==1.4.4"
  export CONVOLT_ORACLES=$folder
  [ "$(cat "$folder/installed" 2>/dev/null)" != "$wanted" ] || return 0
  pip install --quiet --no-deps --no-compile --upgrade --target "$folder" $wanted >&2
  echo "$wanted" >"$folder/installed"
}

# whisper.cpp has an older ggml, which the plugin must serve too. flite speaks for it. Tests skip without them.
install_whisper() {
  [ -z "${CONVOLT_WHISPER:-}" ] || return 0
  if from_conda_forge whisper whisper.cpp=1.8.3; then export CONVOLT_WHISPER="$root/.tools/whisper"; fi
  command -v flite >/dev/null || from_debian flite || true
}
