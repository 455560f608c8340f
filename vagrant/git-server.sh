#!/bin/sh
# Usage: git-server.sh RULES
# Serves the repository /srv/git/firewall.git read-only, with RULES as its first commit.
set -eu

if ! command -v git >/dev/null; then
    apt-get update -qq
    apt-get install -qqy git
fi

if [ ! -d /srv/git/firewall.git ]; then
    git init -q -b main /srv/git/firewall.git
    cp "$1" /srv/git/firewall.git/rules.yaml
    cd /srv/git/firewall.git
    git config user.name Operator
    git config user.email ops@example.org
    git add rules.yaml
    git commit -qm 'Add the first rules'
fi

cat >/etc/systemd/system/git-daemon.service <<UNIT
[Service]
# The server runs as another user than the files have, and only reads.
ExecStart=/usr/bin/git -c safe.directory=* daemon --reuseaddr --export-all --base-path=/srv/git
DynamicUser=yes

[Install]
WantedBy=multi-user.target
UNIT
systemctl daemon-reload
systemctl enable --now git-daemon
timeout 30 sh -c 'until git ls-remote git://127.0.0.1/firewall.git >/dev/null 2>&1; do sleep 0.2; done'
