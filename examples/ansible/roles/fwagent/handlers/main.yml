- name: Reload fwagent
  ansible.builtin.systemd:
    name: fwagent
    state: reloaded
