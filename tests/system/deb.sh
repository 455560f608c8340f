#!/bin/bash
# shellcheck disable=SC2154 # `run` reads this file after lib.sh, which sets $lab.
# The life of the .deb. Port 5000 is in no rule, and 9000 is opened by hand.

step 'deb: installing changes no rule and starts nothing'
before=$(rules)
ok inside apt-get install -y /opt/first.deb
same "$(rules)" "$before"
exits 3 inside systemctl is-active fwagent
ok inside systemd-analyze verify --man=no --recursive-errors=no fwagent.service fwagent-restore.service
for unit in fwagent fwagent-restore; do
    ok inside systemd-analyze security --threshold=20 "$unit.service"
done
expect 80 5000 8443 9000
ok inside dpkg --purge fwagent

step 'deb: the first sync cuts nothing'
ok inside /opt/host.sh /opt/first.deb "$SOURCE"
ok status '[.staged.items[].kind] == ["restrict"]'
expect 80 5000

step 'deb: the service has its own user and one capability, and cannot write its orders'
ok inside cat "/proc/$(main_pid)/status"
said "^Uid:\s+$(inside id -u fwagent)\s"
said '^CapPrm:\s+0+1000$'
said '^CapAmb:\s+0+$'
# Not even root can, in the service's view of the files.
for file in config.yaml approvals/mine.yaml; do
    exits 1 inside nsenter --target "$(main_pid)" --mount touch "/etc/fwagent/$file"
    said 'Read-only file system'
done

step 'deb: an approval file closes the default'
approve_by_file default "plan: \"$(status .staged.plan)\""
expect 80 8080 8443 -- 5000 9000

step 'deb: a removal and a hand-added rule wait, with evidence'
ok inside nft add rule inet fwagent input tcp dport 9000 accept
exec {connection}<>"/dev/tcp/$HOST/9000"
commit /old-admin/d
exits 3 inside fwagent sync --json
# This answer comes from inside the sandbox, and that of `status` from root.
cp "$lab/said" "$lab/report"
in_use='.staged.items[] | select(.kind == "drift") | .evidence | .connections == 1 and .listeners[0].port == 9000'
ok jq -e "$in_use" "$lab/report"
ok status "$in_use"' and (.listeners[0].process | startswith("nc"))'
exec {connection}>&-
expect 8443 9000

step 'deb: after a reboot, every rule is back before the network'
before=$(rules)
reboot
same "$(inside cat /run/rules-before-network | without_senders)" "$before"
ok inside systemctl is-active fwagent
expect 80 8443 9000 -- 5000

step 'deb: restarting nftables.service loses nothing, with the daemon or without'
for daemon in stop start; do
    ok inside systemctl "$daemon" fwagent
    for action in restart reload; do
        ok inside systemctl "$action" nftables
        eventually inside nft list table inet fwagent
        expect 80 8443 9000 -- 5000
    done
done

step 'deb: the watchdog is fed, and a killed daemon comes back'
ok inside systemctl reload fwagent
ok inside systemctl show --value -p WatchdogTimestampMonotonic fwagent
said '^[1-9]'
ok inside systemctl kill --signal=KILL fwagent
eventually inside sh -c 'systemctl show -p NRestarts fwagent | grep -x NRestarts=1 && systemctl is-active fwagent'
expect 80 8443 9000 -- 5000

step 'deb: an upgrade keeps the rules, the config and the state, and restarts the daemon'
approve_by_file old-admin "items: [\"$(status '.staged.items[] | select(.name == "old-admin") | .id')\"]"
kept() { rules && inside cat /etc/fwagent/config.yaml && inside fwagent snapshots --json; }
before=$(kept) old_pid=$(main_pid)
keeps_closed 5000 inside apt-get install -y /opt/newer.deb
ok inside systemctl is-active fwagent
ok test "$(main_pid)" != "$old_pid"
same "$(kept)" "$before"
expect 80 9000 -- 5000 8443

step 'deb: a rollback undoes what was approved before the upgrade'
ok inside fwagent rollback
ok status .held
expect 80 8443 9000 -- 5000

step 'deb: a disabled service stays so through a package change, and a reboot keeps its rules'
ok inside systemctl disable --now fwagent
ok inside dpkg -i /opt/first.deb
reboot
exits 3 inside systemctl is-active fwagent
ok status .held
expect 80 8443 9000 -- 5000

step 'deb: removing leaves the rules, and says how to clear them'
ok inside systemctl enable --now fwagent
before=$(rules)
ok inside apt-get remove -y fwagent
advice=$(grep -o 'nft delete table.*[a-z]' "$lab/said")
exits 3 inside systemctl is-active fwagent
ok inside test -e /etc/fwagent/config.yaml -a -e /var/lib/fwagent/state.json
ok inside dpkg --purge fwagent
same "$(inside find /etc /var/lib -name 'fwagent*')" ''
same "$(rules)" "$before"
expect 80 -- 5000
ok inside sh -ec "$advice"
expect 5000
