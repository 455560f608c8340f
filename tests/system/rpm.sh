#!/bin/bash
# shellcheck disable=SC2154 # `run` reads this file after lib.sh, which sets $lab.
# The life of the .rpm. Debian has no RPM database of what is installed, hence --nodeps.

# A failed scriptlet is only a warning to rpm.
rpm_runs() {
    inside rpm --nodeps "$@" 2>&1 | tee "$lab/rpm" && ! grep -q scriptlet "$lab/rpm"
}

step 'rpm: installing makes the user and the folders, and changes no rule'
before=$(rules)
ok rpm_runs --install /opt/first.rpm
same "$(inside stat -c '%U %a' /var/lib/fwagent)" 'fwagent 700'
ok inside systemctl is-enabled fwagent-restore
exits 3 inside systemctl is-active fwagent
same "$(rules)" "$before"
expect 5000

step 'rpm: upgrading keeps the rules and restarts the daemon'
ok inside /opt/host.sh /opt/first.rpm "$SOURCE"
ok inside fwagent approve "$(status .staged.plan)"
before=$(rules) old_pid=$(main_pid)
keeps_closed 5000 rpm_runs --upgrade /opt/newer.rpm
ok inside systemctl is-active fwagent
ok inside systemctl is-enabled fwagent
ok test "$(main_pid)" != "$old_pid"
same "$(rules)" "$before"
ok inside rpm --verify --nodeps fwagent
expect 80 -- 5000

step 'rpm: erasing stops the service and leaves the rules'
ok rpm_runs --erase fwagent
said 'nft delete table inet fwagent'
exits 3 inside systemctl is-active fwagent
same "$(inside find /etc/systemd /usr -name 'fwagent*')" ''
same "$(rules)" "$before"
expect 80 -- 5000
