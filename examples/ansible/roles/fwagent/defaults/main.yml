# The git URL. It is the only variable that must be set.
fwagent_source_url: ""

# A .deb or .rpm on the control machine. If empty, fwagent comes from the host's repositories.
fwagent_package_file: ""

fwagent_labels: {}

# Traffic that nothing closes. The default pins the port that Ansible connects to.
fwagent_protect:
  - name: management-access
    match: { port: "{{ ansible_port | default(22) }}" }
  - name: health-check
    match: { port: 8080 }

# Merged over the rest of the config, such as {source: {ssh_key: /etc/fwagent/deploy_key}}.
fwagent_config: {}

# File names in /etc/fwagent and their contents, for a deploy key, known_hosts or a token.
fwagent_files: {}

# For new hosts only: also apply denies and closed defaults, without an approval.
fwagent_provision: false
