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

median() {
    sort -n | awk '{ values[NR] = $1 } END { print values[int((NR + 1) / 2)] }'
}

# Prints how many milliseconds a command took.
timed() {
    local start=${EPOCHREALTIME/./}
    "$@" >/dev/null || return
    echo $(((${EPOCHREALTIME/./} - start) / 1000))
}
