#!/bin/bash
# Sourced by benches/compare: the peers' part. Each `bench_` function fails once past the cap.
# shellcheck disable=SC2034,SC2154 # The variables are those of benches/compare.

# ufw and firewalld run from a private copy, with a /run of their own.
peer=$lab/peer
python=(env "PYTHONPATH=$peer/usr/lib/python3/dist-packages" "DBUS_SYSTEM_BUS_ADDRESS=unix:path=$lab/bus" /usr/bin/python3)
mount -t tmpfs tmpfs /run

capped() {
    timed timeout --signal=KILL "$CAP" "$@" 2>>started.log
}

fresh_peer() {
    rm -rf "$peer"
    cp -r "$benches/../target/tools/firewalls" "$peer"
}

bench_nft() {
    as_nft_script <work.txt >saved.nft
    measure nft.load nft_load || return
    figures["$work nft.peak"]=$(mebibytes <peak)
    { echo 'flush ruleset' && cat saved.nft; } >reload.nft
    measure nft.add nft_reload
}

nft_load() {
    nft flush ruleset
    weighed nft -f saved.nft
}

nft_reload() {
    echo "add rule inet plain input tcp dport $((1000 + $1)) counter accept" >>reload.nft
    timed nft -f reload.nft
}

bench_iptables() {
    {
        printf '%s\n' '*filter' ':INPUT DROP [0:0]' '-A INPUT -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT'
        case $kind in
        rules) awk '{ print "-A INPUT -p tcp -s " $1 " --dport " $2 " -m comment --comment r" NR " -j ACCEPT" }' work.txt ;;
        prefixes) printf '%s\n' '-A INPUT -m set --match-set listed src -j DROP' '-A INPUT -p tcp --dport 443 -j ACCEPT' ;;
        esac
        echo COMMIT
    } >rules.v4
    : >sets.txt
    if [ "$kind" = prefixes ]; then
        {
            printf 'create %s hash:net maxelem 2000000\n' listed next
            sed 's/^/add next /' work.txt
            printf '%s\n' 'swap next listed' 'destroy next'
        } >sets.txt
    fi
    measure iptables.load iptables_load && measure iptables.add iptables_reload
}

iptables_load() {
    nft flush ruleset
    # A set stays in use for a moment after its rule has gone.
    for _ in $(seq 100); do
        ipset destroy 2>/dev/null && break
        sleep 0.1
    done
    iptables_restore
}

iptables_reload() {
    sed -i "\$i -A INPUT -p tcp --dport $((1000 + $1)) -j ACCEPT" rules.v4
    iptables_restore
}

iptables_restore() {
    capped sh -c '{ [ ! -s sets.txt ] || ipset -exist restore <sets.txt; } && iptables-nft-restore <rules.v4'
}

bench_ufw() {
    rounds=1
    fresh_peer
    cp "$peer"/usr/share/ufw/{ufw.conf,*.rules} "$peer/etc/ufw/"
    # It would load modules and set kernel parameters, which are not ours to change.
    printf 'IPT_SYSCTL=\nIPT_MODULES=\n' >>"$peer/etc/default/ufw"
    # ufw has no sets, so each prefix is a rule.
    awk 'NF == 2 { print "### tuple ### allow tcp " $2 " 0.0.0.0/0 any " $1 " in\n-A ufw-user-input -p tcp --dport " $2 " -s " $1 " -j ACCEPT" }
         NF == 1 { print "### tuple ### deny any any 0.0.0.0/0 any " $1 " in\n-A ufw-user-input -s " $1 " -j DROP" }' work.txt >ufw.rules
    sed -i '/^### RULES ###/r ufw.rules' "$peer/etc/ufw/user.rules"
    measure ufw.load ufw_load && measure ufw.add ufw_add
}

ufw() {
    capped "${python[@]}" "$peer/usr/sbin/ufw" --rootdir="$peer" --datadir="$peer" "$@"
}

ufw_load() {
    ufw --force enable
}

ufw_add() {
    ufw allow from 203.0.113.0/24 to any port 1000 proto tcp
}

bench_firewalld() {
    rounds=1
    fresh_peer
    local zone=$peer/etc/firewalld/zones/public.xml
    case $kind in
    rules)
        awk 'BEGIN { print "<zone>" } END { print "</zone>" }
             { print "<rule family=\"ipv4\"><source address=\"" $1 "\"/><port protocol=\"tcp\" port=\"" $2 "\"/><accept/></rule>" }' work.txt >"$zone"
        ;;
    prefixes)
        awk 'BEGIN { print "<ipset type=\"hash:net\"><option name=\"maxelem\" value=\"2000000\"/>" } END { print "</ipset>" }
             { print "<entry>" $1 "</entry>" }' work.txt >"$peer/etc/firewalld/ipsets/listed.xml"
        echo '<zone><service name="https"/><rule><source ipset="listed"/><drop/></rule></zone>' >"$zone"
        ;;
    esac
    cat >bus.conf <<EOF
<busconfig><listen>unix:path=$lab/bus</listen><policy context="default">
<allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>
EOF
    rm -f bus
    start dbus-daemon --config-file=bus.conf
    until [ -S bus ]; do sleep 0.05; done
    measure firewalld.load firewalld_load && measure firewalld.add firewalld_add
}

# From its start until it says that it runs.
firewalld_load() {
    start "${python[@]}" "$peer/usr/sbin/firewalld" --nofork --nopid --log-target console \
        --system-config "$peer/etc/firewalld" --default-config "$peer/usr/lib/firewalld"
    capped sh -c 'until "$@" --state 2>/dev/null; do sleep 0.05; done' - "${python[@]}" "$peer/usr/bin/firewall-cmd"
}

firewalld_add() {
    local change=(--ipset=listed --add-entry=203.0.113.2)
    [ "$kind" = prefixes ] || change=('--add-rich-rule=rule family=ipv4 source address=203.0.113.0/24 port port=1000 protocol=tcp accept')
    capped "${python[@]}" "$peer/usr/bin/firewall-cmd" "${change[@]}"
}
