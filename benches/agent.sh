#!/bin/bash
# Sourced by benches/compare: fwagent's part.
# shellcheck disable=SC2034,SC2154 # The variables are those of benches/compare.

# Any other list's new member would cut traffic, and wait for approval.
echo 'reconcile: { auto_apply: { feeds: [listed] } }' >>config.yaml

bench_fwagent() {
    write_source
    measure fwagent.load first_load
    figures["$work fwagent.peak"]=$(mebibytes <peak)
    nft list ruleset >saved.nft
    measure fwagent.alone sync_unchanged
    figures["$work fwagent.packet"]=$(first_packet)

    rm -rf run
    start "$binary" --config config.yaml run
    until [ -S run/control.sock ]; do sleep 0.1; done
    await_rest
    measure fwagent.idle sync_unchanged
    measure fwagent.add add_one
    await_rest
    figures["$work fwagent.rest"]=$(awk '/VmRSS/ { print $2 }' "/proc/${started[0]}/status" | mebibytes)

    start sh -c 'exec nft --interactive <churn'
    start churn
    measure fwagent.churn add_one
    stop_all
    measure fwagent.rollback roll_back
}

write_source() {
    rm -rf repo churn
    git init --quiet repo
    mkfifo churn
    case $kind in
    rules) rules "$count" >repo/policy.yaml ;;
    prefixes)
        cp work.txt repo/list.txt
        cat >repo/policy.yaml <<EOF
sets: { listed: { file: list.txt } }
rules:
- { name: listed, action: deny, match: { from: listed } }
- { name: web, match: { port: 443 } }
EOF
        ;;
    esac
    commit
    additions=0
}

first_load() {
    nft flush ruleset
    rm -rf state
    weighed "$binary" --config config.yaml sync --provision
}

sync_unchanged() {
    timed fwagent sync
}

# A source has at most 100,000 rules, so at that size one of them gains a port instead.
add_rule() {
    additions=$((additions + 1))
    if [ "$work" = rules:100000 ]; then
        sed -i "$((additions + 1))s/port: \([0-9]*\)/port: [\1, 1000]/" repo/policy.yaml
    else
        echo "- { name: extra-$additions, match: { from: 203.0.113.0/24, port: $((1000 + additions)) } }" >>repo/policy.yaml
    fi
}

add_prefix() {
    additions=$((additions + 1))
    echo "203.0.113.$((additions * 2))" >>repo/list.txt
}

add_one() {
    if [ "$kind" = rules ]; then add_rule; else add_prefix; fi
    commit
    timed fwagent sync && fwagent log -n 1 --json | grep -q "$(git -C repo rev-parse HEAD)"
}

# A rollback does not undo the update of a feed, so this always undoes a rule.
roll_back() {
    add_rule
    commit
    fwagent resume >/dev/null && timed fwagent rollback
}

await_rest() {
    local before=
    until [ "$before" = "$(cut -d' ' -f14,15 "/proc/${started[0]}/stat")" ]; do
        before=$(cut -d' ' -f14,15 "/proc/${started[0]}/stat")
        sleep 0.5
    done
}

# 100 commits a second to another table, for ten minutes at most.
churn() {
    local i never
    exec {never}<> <(:)
    for ((i = 0; i < 30000; i++)); do
        for command in add delete; do
            echo "$command table inet other"
            read -r -t 0.01 -u "$never" || true
        done
    done >churn
}

# Microseconds for a refused connection from another namespace. Its SYN matches the last rule, or
# is looked for in the whole list.
first_packet() {
    unshare --net sleep 600 >/dev/null &
    local client=$! from=203.0.113.255 port=443
    until [ "$(readlink "/proc/$client/ns/net")" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.01; done
    if [ "$kind" = rules ]; then
        read -r from port < <(awk '/comment "r[0-9]+"/ { last = $3 " " $6 } END { print last }' saved.nft)
        from=${from%.0/24}.1
    fi
    ip link add outside type veth peer name eth0 netns "$client"
    ip address add 192.0.2.1 peer "$from" dev outside
    ip link set outside up
    timeout 60 nsenter --net --target "$client" bash -s "$from" "$port" <<'EOF'
ip address add "$1" peer 192.0.2.1 dev eth0 && ip link set eth0 up && sleep 0.2
start=${EPOCHREALTIME/./}
for ((i = 0; i < 500; i++)); do true <>"/dev/tcp/192.0.2.1/$2"; done 2>/dev/null
echo $(((${EPOCHREALTIME/./} - start) / 500))
EOF
    ip link delete outside
    kill "$client"
}
