#!/bin/bash
# shellcheck disable=SC2154 # `run` reads this file after lib.sh, which sets $lab.
# Host names, users and an end, under the packaged unit. This shell is the resolver and the servers.

# Usage: call USER HOST [SECONDS]
call() { inside runuser -u "$1" -- nc.openbsd -4 -z -w "${3:-10}" "$2" 443; }

# Gives api.example.com this address and no other.
move_api() {
    echo "$1 api.example.com" >"$lab/zone"
    [ -z "${resolver:-}" ] || kill -HUP "$resolver"
}

serve() {
    inside ip route replace default via "$CLIENT"
    ip link set lo up
    ip route replace local 198.18.0.0/16 dev lo
}

step 'egress: only one user reaches only one name'
serve
nc.openbsd -lk 443 </dev/null >/dev/null &
server=$!
move_api 198.18.0.1
dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts --addn-hosts="$lab/zone" \
    --local=/example.com/ 2>/dev/null &
resolver=$!
ok inside sh -c "rm -f /etc/resolv.conf && echo nameserver $CLIENT >/etc/resolv.conf"
eventually call nobody api.example.com
ok call backup 198.18.9.9
ok inside /opt/host.sh /opt/first.deb "$SOURCE"
commit 's/inbound: deny/&, outbound: deny/
s/^rules:/sets: { api: { dns: api.example.com } }\n&/
/old-admin/a\  - { name: dns, match: { direction: outbound, service: dns } }\
  - { name: api, match: { direction: outbound, to: api, port: 443, user: backup } }'
exits 3 inside fwagent sync
approve_by_file egress "plan: \"$(status .staged.plan)\""
ok call backup api.example.com
exits 1 call nobody api.example.com 1
exits 1 call root api.example.com 1

step 'egress: the service follows the replies that a program gets'
for number in {2..9}; do
    move_api "198.18.0.$number"
    ok call backup api.example.com
done
ok inside fwagent rules --full
said '198\.18\.0\.9'
exits 1 call backup 198.18.9.9 1

step 'egress: neither NXDOMAIN nor a reboot with no DNS closes anything'
: >"$lab/zone"
kill -HUP "$resolver"
ok inside fwagent sync
said 'no such name'
ok call backup 198.18.0.9
kill "$resolver"
resolver=
reboot
serve
ok call backup 198.18.0.9
exits 1 call nobody 198.18.0.9 1
exits 1 call backup 198.18.9.9 1

step 'egress: the service ends a rule and its connection'
ok inside fwagent allow --port 5000 --for 3s
exec {connection}<>"/dev/tcp/$HOST/5000"
ok inside ss -Htn state established 'sport = 5000'
said 5000
eventually inside sh -c "! ss -Htn state established 'sport = 5000' | grep 5000"
ok inside fwagent log
said 'has reached its end'
exec {connection}>&-
expect 80 -- 5000
kill "$server"
ok inside rm /etc/resolv.conf
