#!/bin/bash
# shellcheck disable=SC2154 # `run` reads this file after lib.sh, which sets $lab.
# Root and the service share one state folder, one config and one deploy key.

# Shows that the service itself can fetch a new commit and apply it.
service_takes() {
    commit "\$a\\  - { name: port-$1, match: { port: $1 } }"
    ok inside systemctl restart fwagent
    eventually inside sh -c "nft list table inet fwagent | grep port-$1"
    ok inside systemctl stop fwagent
}

step 'access: the commands of the cloud-init example leave nothing that belongs to root'
ok inside dpkg -i /opt/first.deb
ok inside fwagent init --source "$SOURCE" --label role=web
ok inside fwagent sync --provision
expect 80 -- 5000
for command in plan status hold resume rollback resume; do
    ok inside sh -c "umask 077; fwagent $command || [ \$? = 3 ]"
done
same "$(inside find /var/lib/fwagent /run/fwagent ! -user fwagent)" ''
service_takes 7001

step "access: root's git runs as the service's user"
ok inside sh -c 'printf "#!/bin/sh\nid -un >>/tmp/git-users\nexec /usr/bin/git \"\$@\"\n" >/opt/git; chmod +x /opt/git'
exits 3 inside env PATH=/opt:/usr/bin fwagent plan
same "$(inside sort -u /tmp/git-users)" fwagent

step 'access: the service reads a checkout that root owns, as a path and as a URL'
ok inside fwagent init --force --source /srv/git/firewall.git
service_takes 7002
ok inside fwagent init --force --source file:///srv/git/firewall.git
service_takes 7003

step "access: a config with a password is for root's and the service's eyes only"
ok inside fwagent init --force --source "https://user:secret@$HOST/firewall.git"
same "$(inside stat -c '%U:%G %a' /etc/fwagent/config.yaml)" 'root:fwagent 640'

step 'access: a deploy key serves both, and root is told when the service cannot read it'
inside tee /etc/fwagent/known_hosts <"$lab/known_hosts" >/dev/null
inside install -m 600 /dev/stdin /etc/fwagent/key <"$lab/key"
echo "source: { url: 'root@$HOST:/srv/git/firewall.git', ssh_key: key, known_hosts: known_hosts }" |
    inside tee /etc/fwagent/config.yaml >/dev/null
exits 1 inside fwagent plan
said 'as user fwagent.*ssh_key'
ok inside sh -c 'chgrp fwagent /etc/fwagent/key && chmod 640 /etc/fwagent/key'
service_takes 7004
exits 3 inside fwagent plan

step 'access: the service takes over files that root put in its folders'
ok inside find /var/lib/fwagent /run/fwagent -mindepth 1 -exec chown root: {} +
service_takes 7005
