#!/bin/bash
# Sourced by the benchmarks: moves into namespaces of its own, with an empty git source.

export PATH="$PATH:/usr/sbin:/sbin"
if [ "${FWAGENT_BENCH_OUTSIDE:-}" = "" ]; then
    FWAGENT_BENCH_OUTSIDE=$(readlink /proc/self/ns/net) exec unshare --net --mount "$0" "$@"
fi
[ "$(readlink /proc/self/ns/net)" != "$FWAGENT_BENCH_OUTSIDE" ] || exit 1

binary=$(realpath "${1:-target/release/fwagent}")
lab=$(mktemp -d)
trap 'rm -rf "$lab"' EXIT
cd "$lab" || exit 1
ip link set lo up
git init --quiet repo
mkdir approvals
cat >config.yaml <<EOF
source: { url: $lab/repo }
paths: { state: state, approvals: approvals, run: run }
EOF

fwagent() {
    "$binary" --config config.yaml "$@"
}

# Usage: two_hosts N FIRST SECOND. Makes this namespace the client of 192.0.N.1 and 192.0.N+2.1.
two_hosts() {
    local number=$1 host
    mount -t tmpfs tmpfs /run
    for host in "${@:2}"; do
        ip netns add "$host"
        ip link add "$host" type veth peer name eth0 netns "$host"
        ip address add "192.0.$number.2/24" dev "$host"
        ip link set "$host" up
        ip -netns "$host" address add "192.0.$number.1/24" dev eth0
        ip -netns "$host" link set eth0 up
        ip -netns "$host" route add default via "192.0.$number.2"
        mkdir "$host"
        number=$((number + 2))
    done
}

# Usage: on HOST ARGUMENT... Runs fwagent on one of the two.
on() {
    ip netns exec "$1" "$binary" --config "$1/config.yaml" "${@:2}"
}

commit() {
    git -C repo add --all
    git -C repo -c user.name=bench -c user.email=bench@example.org commit --quiet --allow-empty --message=Change
}

# Rules of the form "tcp from one /24 to one port", none of which can be merged.
rules() {
    awk -v count="$1" 'BEGIN {
        print "rules:"
        for (i = 0; i < count; i++)
            printf "- { name: r%d, match: { from: 10.%d.%d.0/24, port: %d } }\n", i, i / 128 % 256, i % 128 * 2, 10000 + i % 50000
    }'
}

# Spreads such rules over files of 500. The first is repo/policy.yaml.
into_files() {
    awk 'NR > 1 {
        file = NR < 502 ? "repo/policy.yaml" : sprintf("repo/rules-%03d.yaml", (NR - 2) / 500)
        if (NR % 500 == 2) print "rules:" >file
        print >file
    }'
}

median() {
    sort -n | awk '{ values[NR] = $1 } END { print values[int((NR + 1) / 2)] }'
}

# Prints how many milliseconds a command took.
timed() {
    local start=${EPOCHREALTIME/./}
    "$@" >/dev/null || return
    echo $(((${EPOCHREALTIME/./} - start) / 1000))
}

# The same rules as a person would write them for nft. A line is a prefix and, for a rule, its port.
as_nft_script() {
    awk 'NF == 2 { rules[NR] = "ip saddr " $1 " tcp dport " $2 " counter accept comment \"r" NR - 1 "\"" }
         NF == 1 { members[NR] = $1 }
         END {
             print "table inet plain {"
             if (1 in members) {
                 print "set listed { type ipv4_addr; flags interval; elements = {"
                 for (i = 1; i <= NR; i++) print members[i] ","
                 print "}; }"
             }
             print "chain input { type filter hook input priority 0; policy drop; ct state established,related accept"
             if (1 in members) print "ip saddr @listed counter drop; tcp dport 443 counter accept"
             else for (i = 1; i <= NR; i++) print rules[i]
             print "}; }"
         }'
}
