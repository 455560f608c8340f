- name: Require a source
  ansible.builtin.assert:
    that: fwagent_source_url | length > 0
    fail_msg: Set fwagent_source_url.
    quiet: true

- name: Install from the host's repositories
  ansible.builtin.package:
    name: fwagent
  when: not fwagent_package_file

- name: Install from a file
  ansible.builtin.include_tasks: package_file.yml
  when: fwagent_package_file | length > 0

- name: Write the keys and tokens
  ansible.builtin.copy:
    dest: /etc/fwagent/{{ item.key }}
    content: "{{ item.value }}"
    owner: root
    group: fwagent
    mode: "0640"
  loop: "{{ fwagent_files | dict2items }}"
  no_log: true

- name: Write the config
  ansible.builtin.copy:
    dest: /etc/fwagent/config.yaml
    content: "{{ fwagent_basics | combine(fwagent_config, recursive=true) | to_nice_yaml(indent=2) }}"
    owner: root
    group: fwagent
    mode: "0640"
  vars:
    fwagent_basics:
      source: { url: "{{ fwagent_source_url }}" }
      host: { labels: "{{ fwagent_labels }}" }
      reconcile: { protect: "{{ fwagent_protect }}" }
  # The URL may hold a password.
  diff: false
  notify: Reload fwagent

- name: Run the service
  ansible.builtin.systemd:
    name: fwagent
    enabled: true
    state: started

- name: Sync, which fails if the config or the source is bad
  ansible.builtin.command: fwagent sync --json {{ '--provision' if fwagent_provision | bool else '' }}
  register: fwagent_sync
  # 3: something waits for approval.
  failed_when: fwagent_sync.rc not in [0, 3]
  changed_when: fwagent_sync.rc in [0, 3] and (fwagent_sync.stdout | from_json).changed
