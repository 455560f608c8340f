#!/bin/sh
# Usage: host.sh PACKAGE URL
# Installs fwagent, points it at URL and starts it. The closed default then waits for approval.
set -eu

if ! command -v fwagent >/dev/null; then
    case $1 in
    *.deb)
        command -v git >/dev/null || apt-get update -qq
        apt-get install -qqy "$1"
        ;;
    *.rpm) dnf install -qy "$1" ;;
    esac
fi

# A drop in any table is final, so firewalld would close what the walk-through opens.
if systemctl -q is-active firewalld; then
    systemctl disable --now firewalld
fi

[ -e /etc/fwagent/config.yaml ] || fwagent init --source "$2" --label role=web
systemctl enable --now fwagent
# Exit code 3 says that something waits for a person.
fwagent sync || [ $? = 3 ]
