#!/bin/sh
# Two machines, node0 and node1, made of Linux namespaces. Each has a host name, an address, shared
# memory and a folder `disk` of its own, and a network that leads only to the other.
#
#   unshare --map-root-user --net --mount sh cluster.sh start MPIEXEC COMMAND...
#
# Run it in a folder that has nodes/node0, nodes/node1 and an empty disk. A machine sees its own
# folder as `disk`, and nothing in `nodes`. `disk/profile` is read at its login.
set -eu
case $1 in
start)
    export CLUSTER="$PWD" OUTSIDE="/proc/$$/ns/mnt"
    mount -t tmpfs none /run
    printf '127.0.0.1 localhost\n10.0.0.1 node0\n10.0.0.2 node1\n' >hosts
    mount --bind hosts /etc/hosts
    ip netns add node0
    ip netns add node1
    ip link add eth0 netns node0 type veth peer name eth0 netns node1
    for number in 0 1; do
        ip -n node$number address add 10.0.0.$((number + 1))/24 dev eth0
        ip -n node$number link set eth0 up
        ip -n node$number link set lo up
    done
    # Linux reports a link's carrier up to a second late, and MPI ignores a link that has none.
    for node in node0 node1; do
        until ip -n $node link show eth0 | grep -q 'state UP'; do sleep 0.05; done
    done
    # mpiexec is on node0, and this script stands in for its rsh.
    mpiexec=$2 && shift 2
    sh "$0" login node0 '"$@"' "$mpiexec" -hosts node0,node1 -n 2 \
        -launcher rsh -launcher-exec "$0" -envnone "$@"
    ;;
login)
    node=$2 && shift 2
    exec nsenter --mount="$OUTSIDE" ip netns exec "$node" unshare --uts --ipc \
        sh "$0" inside "$node" "$@"
    ;;
inside)
    hostname "$2"
    mount -t tmpfs none /dev/shm
    mount --bind "$CLUSTER/nodes/$2" "$CLUSTER/disk"
    mount -t tmpfs none "$CLUSTER/nodes"
    cd "$CLUSTER/disk"
    . ./profile
    line=$3 && shift 3
    exec sh -c "exec $line" - "$@"
    ;;
*) # As rsh: a host, and the words of a command line.
    node=$1 && shift
    exec sh "$0" login "$node" "$*"
    ;;
esac
