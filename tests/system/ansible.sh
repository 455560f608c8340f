#!/bin/bash
# shellcheck disable=SC2154 # `run` reads this file after lib.sh, which sets $lab.
# The role and the playbook, over SSH. `first` and `second` are two names of the one container.

play() {
    LC_ALL=C.UTF-8 ANSIBLE_HOME=$lab/ansible ANSIBLE_PIPELINING=1 ANSIBLE_NOCOLOR=1 \
        ANSIBLE_SSH_ARGS="-F $lab/ssh_config -o ControlMaster=auto -o ControlPersist=10" \
        ansible-playbook -i first,second -e ansible_python_interpreter=/usr/bin/python3 \
        "examples/ansible/$1.yml" "${@:2}"
}

set_up() {
    play install --limit first -e "fwagent_source_url=$SOURCE fwagent_provision=true" \
        -e "fwagent_package_file=$lab/root/opt/first.deb" -e '{"fwagent_labels": {"role": "web"}}'
}

roll_out() { play approve -e "approval=$lab/$1.yaml commit=$(inside git -C /srv/git/firewall.git rev-parse HEAD)"; }

stopped_at_the_first_host() {
    said '^first .* failed=1'
    ! grep -q second "$lab/said" || fail 'the second batch was started'
}

step 'ansible: the role installs and configures, and a second run changes nothing'
ok set_up
expect 80 8443 -- 5000
ok set_up
said '^first .* changed=0'

step 'ansible: the pull-request check shows a removal, and diff writes its approval'
commit /old-admin/d
in_repository=(inside env -C /srv/git/firewall.git)
ok "${in_repository[@]}" /opt/check.sh HEAD~
said 'remove . old-admin'
"${in_repository[@]}" fwagent diff HEAD~ HEAD --print-approval --confirm-within 10m >"$lab/change.yaml"

step 'ansible: a held host stops the rollout, and gets no approval'
ok inside fwagent hold
exits 2 roll_out change
stopped_at_the_first_host
same "$(inside ls /etc/fwagent/approvals)" ''
ok inside fwagent resume

step 'ansible: so does an approval that has expired'
sed 's/^expires:.*/expires: 2001-01-01T00:00:00Z/' "$lab/change.yaml" >"$lab/stale.yaml"
exits 2 roll_out stale
stopped_at_the_first_host
said expired
expect 8443

step 'ansible: the approval removes the rule and is confirmed, and a second run changes nothing'
ok roll_out change
said '^first .* changed=[1-9]'
ok status '.staged == null and .confirm_by == null'
ok inside sh -c "journalctl -t fwagent -t sshd | sed -n '/1 removed/,\$p'"
said 'Accepted publickey'
expect 80 -- 8443
ok roll_out change
said '^first .* changed=0'
said '^second .* changed=0'

step 'ansible: a host that has missed an approval stops the rollout'
commit 's/\[80, 443\]/[80, 443, 444, 445]/'
exits 0 inside fwagent sync
commit 's/, 445//'
commit 's/, 444//'
"${in_repository[@]}" fwagent diff HEAD~ HEAD --print-approval >"$lab/later.yaml"
exits 2 roll_out later
stopped_at_the_first_host
said 'also needs an approval for the change from'

step 'ansible: its inventory becomes one of ours'
printf '%s\n' '[role_web]' 'web-01 ansible_host=192.0.2.11' '[role_db]' 'db-01 ansible_host=2001:db8::21' \
    '[env_prod:children]' role_web role_db >"$lab/hosts.ini"
ok play inventory -i "$lab/hosts.ini" -e "output=$lab/root/opt/inventory.yaml"
ok inside sh -c 'mkdir /tmp/fleet && cp /opt/inventory.yaml /tmp/fleet && echo "rules: []" >/tmp/fleet/rules.yaml'
ok inside fwagent reach /tmp/fleet --port 22 --label role=db --label env=prod
said '^db-01: allow'
