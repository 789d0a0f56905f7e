# Usage: unshare --map-root-user --net bash two_nodes.sh PYTHON SCRIPT
# Runs a torchrun node in this network namespace and one in another, joined by a virtual cable.
# Both namespaces go when their processes end.
set -eu
python=$1 script=$2
if [ "$(ip -o link show up | wc -l)" != 0 ]; then
  echo "Run this in a new network namespace." >&2
  exit 1
fi

unshare --net sleep infinity &
other=$!
trap 'kill $(jobs -p)' EXIT
while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.1; done
ip link add cable type veth peer name cable netns $other

node() {
  local rank=$1
  shift
  "$@" ip address add "10.0.0.$((rank + 1))/24" dev cable
  "$@" ip link set lo up
  "$@" ip link set cable up
  GLOO_SOCKET_IFNAME=cable "$@" "$python" -m torch.distributed.run --nnodes 2 --node-rank "$rank" \
    --nproc-per-node 1 --master-addr 10.0.0.1 --master-port 29500 "$script"
}

node 1 nsenter --target $other --net &
second=$!
node 0 env
wait $second
