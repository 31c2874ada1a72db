# shellcheck shell=bash
# Finds or installs what the tests need. To be sourced.
#
# A `need_*` function that fails leaves its reason in LACK. Callers test them with `if` or `&&`,
# where `set -e` is off, so each step checks its own result.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/millrace
LACK=
mkdir -p "$CACHE"
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$CACHE/target}
export PYTHONPYCACHEPREFIX=$CACHE/pycache RUFF_CACHE_DIR=$CACHE/ruff
# The tests run in other folders.
[[ $CARGO_TARGET_DIR == /* ]] || CARGO_TARGET_DIR=$PWD/$CARGO_TARGET_DIR
[[ ${MILLRACE_BIN:-/} == /* ]] || MILLRACE_BIN=$PWD/$MILLRACE_BIN

KUBERNETES_TOOLS=("kubernetes-client=1.34.3" "kubernetes-helm=4.2.0" "kubernetes-kind=0.31.0")
GO_VERSION=1.26.8
POSTGRES=postgresql=17

have() { command -v "$1" >/dev/null; }

lack() {
  # shellcheck disable=SC2034
  LACK=$1
  return 1
}

need_linux() { [[ $(uname) == Linux ]] || lack "it needs Linux"; }

need_cargo() { have cargo || lack "it needs Rust"; }

# need_program PROGRAM [PACKAGE]: only root gets it from apt; nothing here calls sudo.
need_program() {
  if ! have "$1" && ((EUID == 0)) && have apt-get; then
    apt-get -qq update &&
      DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${2:-$1}" >&2
  fi
  have "$1" || lack "it needs $1"
}

# need_server PROGRAM PACKAGE: unpacks it into the cache, since installing it would start a service.
need_server() {
  local prefix=$CACHE/debian-$2
  if ! have "$1" && [[ ! -f $prefix/complete ]] && have apt-get; then
    ((EUID != 0)) || apt-get -qq update
    rm -rf "$prefix"
    mkdir -p "$prefix" && (cd "$prefix" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$2" >&2 &&
      dpkg-deb --extract ./*.deb . && rm ./*.deb && touch complete)
  fi
  [[ ! -f $prefix/complete ]] || PATH=$prefix/usr/bin:$PATH
  have "$1" || lack "it needs $1"
}

# The system's, or else conda-forge's. Installing Debian's would start a service.
need_postgres() {
  local folder prefix=$CACHE/${POSTGRES/=/-}
  for folder in /usr/lib/postgresql/*/bin; do
    have initdb || [[ ! -x $folder/initdb ]] || PATH=$folder:$PATH
  done
  have initdb && return
  if [[ ! -f $prefix/complete ]] && have micromamba; then
    rm -rf "$prefix"
    micromamba create -q -y -p "$prefix" -c conda-forge "$POSTGRES" >&2 && touch "$prefix/complete"
  fi
  # Last, since it comes with programs of its own that the system has too.
  [[ ! -f $prefix/complete ]] || PATH=$PATH:$prefix/bin
  have initdb || lack "it needs PostgreSQL, or micromamba to install that"
}

need_java() { need_program java default-jre-headless && need_program mvn maven; }

need_jdk() { need_program javac default-jdk-headless; }

need_node() { need_program node nodejs && need_program npm; }

# Debian's Go is too old for franz-go, and even to switch toolchains by itself. It can still fetch
# one, since each is published as a module.
need_go() {
  local module root
  have go || need_program update-ca-certificates ca-certificates || true
  need_program go golang-go || return
  ! printf '%s\n' "go${GO_VERSION%.*}" "$(go env GOVERSION)" | sort -CV || return 0
  module=golang.org/toolchain@v0.0.1-go$GO_VERSION.$(go env GOOS)-$(go env GOARCH)
  root=$CACHE/go-toolchain/$module
  # A module's files come without their modes.
  (cd "$CACHE" && GOMODCACHE=$CACHE/go-toolchain go mod download -modcacherw "$module") &&
    chmod -R +x "$root/bin" "$root/pkg/tool" || lack "it needs Go ${GO_VERSION%.*}" || return
  PATH=$root/bin:$PATH
  unset GOROOT
}

need_python() { need_venv "$ROOT/tests/requirements.txt"; }

# need_venv REQUIREMENTS: puts a virtual environment with those packages first on PATH.
need_venv() {
  local venv
  python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
    lack "it needs Python 3.11 or later" || return
  venv=$CACHE/venv-$({ cat "$1" && python3 -VV; } | cksum | cut -d' ' -f1)
  if [[ ! -f $venv/complete ]]; then
    python3 -m venv --clear "$venv" && "$venv/bin/pip" install -q -r "$1" >&2 ||
      lack "pip could not install $1" || return
    touch "$venv/complete"
  fi
  PATH=$venv/bin:$PATH
}

# need_kubernetes_tools PROGRAM...: pinned ones if there is micromamba, and else those on PATH.
need_kubernetes_tools() {
  local prefix program
  prefix=$CACHE/kubernetes-$(cksum <<<"${KUBERNETES_TOOLS[*]}" | cut -d' ' -f1)
  if [[ ! -f $prefix/complete ]] && have micromamba; then
    rm -rf "$prefix"
    micromamba create -q -y -p "$prefix" -c conda-forge "${KUBERNETES_TOOLS[@]}" >&2 &&
      touch "$prefix/complete"
  fi
  [[ ! -f $prefix/complete ]] || PATH=$prefix/bin:$PATH
  for program; do
    have "$program" || lack "it needs $program, or micromamba to install that" || return
  done
}

# All at once, or their dependencies would be built twice, with different features.
build_binaries() {
  (cd "$ROOT" && cargo build --release --locked -p millrace -p millrace-simulation -p millrace-load)
}

# Sets MILLRACE_BIN, unless the caller has.
build_release() {
  if [[ -z ${MILLRACE_BIN:-} ]]; then
    build_binaries || return
    MILLRACE_BIN=$CARGO_TARGET_DIR/release/millrace
  fi
  export MILLRACE_BIN
}
