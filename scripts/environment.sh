# Shared by ./run and ./test: a virtual environment in .venv with the checkout installed.

unset PYTHONDONTWRITEBYTECODE # containers set it, and then every start compiles the checkout again

is_new_enough() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }

# A Mac's own python3 is too old, so this looks further, unless PYTHON names one.
find_python() {
  local candidate candidates=(python3 python3.14 python3.13 python3.12 python3.11)
  [ -z "${PYTHON:-}" ] || candidates=("$PYTHON")
  for candidate in "${candidates[@]}"; do
    is_new_enough "$candidate" && command -v "$candidate" && return
  done
  echo "convolt: ${candidates[0]} is not Python 3.11 or later; install one, or name it with PYTHON=/path/to/python" >&2
  return 1
}

# install_project [EXTRAS] does nothing if pyproject.toml has not changed since it last ran.
install_project() {
  local stamp="$root/.venv/installed${1:+-$1}"
  if cmp -s "$root/pyproject.toml" "$stamp"; then
    export PATH="$root/.venv/bin:$PATH"
    return
  fi
  echo "convolt: installing into $root/.venv" >&2
  if ! is_new_enough "$root/.venv/bin/python" || [ ! -x "$root/.venv/bin/pip" ]; then
    local python
    python=$(find_python)
    "$python" -m venv --clear "$root/.venv"
  fi
  export PATH="$root/.venv/bin:$PATH"
  # Without the build hook: a checkout unpacks its kernels when a GPU is first opened.
  export HATCH_BUILD_NO_HOOKS=true
  if [ -z "${1:-}" ]; then
    pip install --quiet --no-compile --editable "$root[plugin]" >&2
  elif ! install_with_uv "$root[$1,kernels]"; then
    pip install --quiet --no-compile --editable "$root[$1,plugin]" >&2
    pip install --quiet --no-compile --editable "$root[kernels]" >&2 ||
      echo "convolt: Slang does not install here, so this checkout cannot change its kernels" >&2
  fi
  unset HATCH_BUILD_NO_HOOKS
  cp "$root/pyproject.toml" "$stamp"
}

# The extras are large, and uv takes a fifth of pip's time. It reads none of pip's settings, so it may fail where pip works.
install_with_uv() {
  local link links=()
  for link in ${PIP_FIND_LINKS:-}; do links+=(--find-links "$link"); done
  pip install --quiet uv >&2 &&
    uv pip install --quiet --python "$root/.venv" ${links[@]+"${links[@]}"} --editable "$1" >&2
}
