# shellcheck shell=bash
# Finds or installs what the tests need. To be sourced.
#
# A `need_*` function that fails leaves its reason in LACK. Callers test them with `if` or `&&`,
# where `set -e` is off, so each step checks its own result.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/millrace
LACK='' APT_UPDATED=''
mkdir -p "$CACHE"
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$CACHE/target}
export PYTHONPYCACHEPREFIX=$CACHE/pycache RUFF_CACHE_DIR=$CACHE/ruff
# The tests run in other directories.
[[ $CARGO_TARGET_DIR == /* ]] || CARGO_TARGET_DIR=$PWD/$CARGO_TARGET_DIR
[[ ${MILLRACE_BIN:-/} == /* ]] || MILLRACE_BIN=$PWD/$MILLRACE_BIN
[[ ${MILLRACE_OLD_BIN:-/} == /* ]] || MILLRACE_OLD_BIN=$PWD/$MILLRACE_OLD_BIN

# The commit of the last release, 0.1, from which the tests upgrade.
export LAST_RELEASE=e570e1c8e50de78752077454be73e111db5979d2
KUBERNETES_TOOLS="kubernetes-client=1.34.3 kubernetes-helm=4.2.0 kubernetes-kind=0.31.0"
GO_VERSION=1.26.8
POSTGRES=postgresql=17
SEAWEEDFS=seaweedfs=4.18

have() { command -v "$1" >/dev/null; }

lack() {
  # shellcheck disable=SC2034
  LACK=$1
  return 1
}

need_linux() { [[ $(uname) == Linux ]] || lack "it needs Linux"; }

need_cargo() { have cargo || lack "it needs Rust"; }

update_apt() { [[ -n $APT_UPDATED ]] || { apt-get -qq update && APT_UPDATED=yes; }; }

# from_apt PACKAGE: only root gets it; nothing here calls sudo.
from_apt() {
  ((EUID == 0)) && have apt-get && update_apt &&
    DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "$1" >&2
}

# need_program PROGRAM [PACKAGE]
need_program() { have "$1" || { from_apt "${2:-$1}" && have "$1"; } || lack "it needs $1"; }

need_libfaketime() {
  compgen -G '/usr/lib/*/faketime/libfaketimeMT.so.1' >/dev/null || from_apt libfaketime ||
    lack "it needs libfaketime"
}

# need_server PROGRAM PACKAGE: unpacks it into the cache, since installing it would start a service.
need_server() {
  local prefix=$CACHE/debian-$2
  if ! have "$1" && [[ ! -f $prefix/complete ]] && have apt-get; then
    ((EUID != 0)) || update_apt
    rm -rf "$prefix"
    mkdir -p "$prefix" && (cd "$prefix" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$2" >&2 &&
      dpkg-deb --extract ./*.deb . && rm ./*.deb && touch complete)
  fi
  [[ ! -f $prefix/complete ]] || PATH=$prefix/usr/bin:$PATH
  have "$1" || lack "it needs $1"
}

# from_conda PACKAGE...: installs them with micromamba, if present, and prints their bin directory.
from_conda() {
  local prefix
  prefix=$CACHE/conda-$(cksum <<<"$*" | cut -d' ' -f1)
  if [[ ! -f $prefix/complete ]]; then
    have micromamba && rm -rf "$prefix" && micromamba create -q -y -p "$prefix" -c conda-forge "$@" >&2 &&
      touch "$prefix/complete" || return
  fi
  echo "$prefix/bin"
}

# need_pinned "PACKAGE..." PROGRAM...: from those packages if it can, and else those on PATH.
need_pinned() {
  local directory packages program
  read -ra packages <<<"$1"
  ! directory=$(from_conda "${packages[@]}") || PATH=$directory:$PATH
  for program in "${@:2}"; do
    have "$program" || lack "it needs $program, or micromamba to install that" || return
  done
}

need_kubernetes_tools() { need_pinned "$KUBERNETES_TOOLS" "$@"; }

# The system's, or else conda-forge's. Installing Debian's would start a service.
need_postgres() {
  local directory
  for directory in /usr/lib/postgresql/*/bin; do
    have initdb || [[ ! -x $directory/initdb ]] || PATH=$directory:$PATH
  done
  # Last, since it comes with programs of its own that the system has too.
  have initdb || ! directory=$(from_conda "$POSTGRES") || PATH=$PATH:$directory
  have initdb || lack "it needs PostgreSQL, or micromamba to install that"
}

need_seaweedfs() { need_pinned "$SEAWEEDFS" weed; }

need_java() {
  # Maven only downloads here, and ends before the optimising compiler has repaid its CPU.
  export MAVEN_OPTS=${MAVEN_OPTS:--XX:TieredStopAtLevel=1}
  need_program java default-jre-headless && need_program mvn maven
}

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

# All at once, or their dependencies would be built twice, with different features.
QUICK_BUILD=(cargo build --profile quick --locked -p millrace -p millrace-simulation -p millrace-load)

build_binaries() { (cd "$ROOT" && "${QUICK_BUILD[@]}"); }

# Sets MILLRACE_BIN, unless the caller has.
build_millrace() {
  if [[ -z ${MILLRACE_BIN:-} ]]; then
    build_binaries || return
    MILLRACE_BIN=$CARGO_TARGET_DIR/quick/millrace
  fi
  export MILLRACE_BIN
}

# Sets MILLRACE_OLD_BIN, unless the caller has. It stays unset without Rust or without the release's
# commit, and each test that needs it then says so.
build_last_release() {
  local binary=$CACHE/release-$LAST_RELEASE/millrace
  if [[ -z ${MILLRACE_OLD_BIN:-} ]]; then
    if [[ ! -x $binary ]]; then
      have cargo && git -C "$ROOT" cat-file -e "$LAST_RELEASE^{commit}" 2>/dev/null || return 0
      build_commit "$LAST_RELEASE" "$binary" || return
    fi
    MILLRACE_OLD_BIN=$binary
  fi
  export MILLRACE_OLD_BIN
}

# build_commit COMMIT BINARY: compiles only our own crates, without optimisation, and takes their
# dependencies from the quick build.
build_commit() (
  local source=$2.source crate unoptimised=()
  rm -rf "$source" && mkdir -p "$source" && cd "$source" && git -C "$ROOT" archive "$1" | tar -x || return
  while read -r crate; do
    unoptimised+=(--config "profile.quick.package.$crate.opt-level=0")
  done < <(sed -n 's/^name = "\(millrace.*\)"$/\1/p' Cargo.lock)
  # Only the directory of intermediate files is shared, so `quick/millrace` stays as it is. Cargo
  # tells our crates from the clone's by their version and their profile.
  CARGO_BUILD_BUILD_DIR=$CARGO_TARGET_DIR "${QUICK_BUILD[@]}" --bin millrace --target-dir target \
    "${unoptimised[@]}" && mv target/quick/millrace "$2" && rm -rf "$source"
)

# behind LOG COMMAND...: starts it at the lowest priority, and leaves its id in `$!`. It needs a
# session of its own, since Linux shares the processors among sessions before it looks at `nice`.
behind() {
  # shellcheck disable=SC2016
  setsid bash -c 'echo 19 2>/dev/null >/proc/self/autogroup; exec nice -n 19 "$@"' - "${@:2}" &>"$1" &
}

# Ends what `behind` started, which Ctrl-C does not reach.
end_behind() {
  local id
  for id in $(jobs -rp); do kill -- "-$id" 2>/dev/null || true; done
}
