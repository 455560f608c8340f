# packaging/build stages the files, defines the three macros that name them, and adds the changelog.
# The scriptlets use no systemd macros, so that the package can be built on Debian.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w3.xzdio
%global _buildhost fwagent.example.org
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1

Name:           fwagent
Version:        %{pkg_version}
Release:        %{pkg_release}
Summary:        Firewall rules from git, with removals held for approval
License:        MIT OR Apache-2.0
Group:          System Environment/Daemons
Requires:       git-core
Requires(post): systemd
Requires(preun): systemd
Requires(postun): systemd

%description
fwagent keeps a host's firewall in step with a git repository. Additions apply
by themselves. Removals, and anything else that cuts traffic, wait for a
person, who is shown what would break. Pinned ports such as SSH never close.

%install
cp -a %{staged}/. %{buildroot}

%post
systemd-sysusers fwagent.conf
systemd-tmpfiles --create fwagent.conf
if [ "$1" -eq 1 ]; then
    # It does nothing until there are rules to restore.
    systemctl --quiet enable fwagent-restore.service || :
fi

%preun
if [ "$1" -eq 0 ]; then
    systemctl --quiet disable fwagent.service fwagent-restore.service || :
    if [ -d /run/systemd/system ]; then
        systemctl stop fwagent.service fwagent-restore.service || :
    fi
    cat /usr/share/fwagent/removed.txt || :
fi

%postun
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    if [ "$1" -ge 1 ]; then
        systemctl try-restart fwagent.service || :
    fi
fi

%files
%dir /etc/fwagent
%dir /etc/fwagent/approvals
/usr/bin/fwagent
/usr/lib/systemd/system/fwagent*.service
/usr/lib/sysusers.d/fwagent.conf
/usr/lib/tmpfiles.d/fwagent.conf
/usr/share/bash-completion/completions/fwagent
/usr/share/fish/vendor_completions.d/fwagent.fish
/usr/share/zsh/site-functions/_fwagent
/usr/share/fwagent
%dir /usr/share/doc/fwagent
%license /usr/share/doc/fwagent/copyright
%doc /usr/share/doc/fwagent/docs
%doc /usr/share/doc/fwagent/examples
%doc /usr/share/man/man5/fwagent*
%doc /usr/share/man/man8/fwagent*
