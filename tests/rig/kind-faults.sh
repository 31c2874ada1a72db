# shellcheck shell=bash
# The fault verbs of kube-rig, for a cluster that kind made. To be sourced by a script that sets
# NAME, and defines `die`, `engine` (Docker or podman) and `api_answers`.

worker() {
  [[ ${1:-} == [1-9] ]] || die "no such node: ${1:-}"
  echo "$NAME-worker${1#1}"
}

control_plane() { engine exec "$NAME-control-plane" "$@"; }

# retry WHAT CMD...
retry() {
  local end=$((SECONDS + 180))
  until "${@:2}" &>/dev/null; do
    ((SECONDS < end)) || die "timed out waiting for $1"
    sleep 0.5
  done
}

cmd_node-exec() {
  local node; node=$(worker "${1:-}")
  engine exec --interactive "$node" "${@:2}"
}

# A power cut: without its link, nothing on the node gets to say goodbye. Its disk survives.
cmd_node-stop() {
  local node address; node=$(worker "${1:-}")
  address=$(engine inspect -f '{{.NetworkSettings.Networks.kind.IPAddress}}' "$node")
  [[ $address ]] || return 0
  engine exec "$node" ip link set eth0 down
  engine kill "$node" >/dev/null
  engine wait "$node" >/dev/null
  [[ $KIND_EXPERIMENTAL_PROVIDER == podman ]] || return 0
  # Docker would hand out the same address again, and podman the next.
  engine network disconnect kind "$node"
  engine network connect --ip "$address" kind "$node"
}

cmd_node-start() {
  local node; node=$(worker "${1:-}")
  engine start "$node" >/dev/null
  retry "$node" engine exec "$node" systemctl is-active kubelet
}

# move_manifests FROM TO: of the API server and the two that would lose their leases and exit.
move_manifests() {
  # shellcheck disable=SC2016
  control_plane sh -c 'for f in "$0"/kube-*.yaml; do [ ! -f "$f" ] || mv "$f" "$1"; done' "$1" "$2"
}

# The kubelet alone would give it half a minute to finish its watches.
api_is_killed() {
  local id
  for id in $(control_plane ctr -n k8s.io containers ls -q \
    'labels."io.kubernetes.container.name"==kube-apiserver'); do
    control_plane ctr -n k8s.io tasks kill -s KILL "$id" || true
  done
  ! api_answers
}

cmd_apiserver-stop() {
  move_manifests /etc/kubernetes/manifests /etc/kubernetes
  retry "the API server to stop" api_is_killed
}

cmd_apiserver-start() {
  move_manifests /etc/kubernetes /etc/kubernetes/manifests
  retry "the API server" api_answers
}
