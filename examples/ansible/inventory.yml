# ansible-playbook -i INVENTORY inventory.yml -e output=$PWD/firewall/inventory.yaml
#
# Writes an Ansible inventory as fwagent's. It connects to no host.
# A host's labels come from groups such as `role_web` and `env_prod`, and from its `fwagent_labels`.
# Its addresses are its `fwagent_addresses`, or else its `ansible_host`, which must then be an address.
- name: Write the inventory for fwagent
  hosts: all
  gather_facts: false
  become: false
  any_errors_fatal: true
  vars:
    prefixes: "{{ label_groups | default(['role', 'env', 'site']) }}"

  tasks:
    - name: Describe each host
      vars:
        pattern: "^({{ prefixes | join('|') }})_(.+)$"
        pairs: "{{ group_names | map('regex_findall', pattern) | select | map('first') | list }}"
        labels: "{{ dict(pairs) | combine(fwagent_labels | default({})) }}"
        # Without an `ansible_host` of its own, a host has its name there.
        address: "{{ fwagent_addresses | default([ansible_host] if ansible_host is match('[0-9.]+$|.*:') else []) }}"
      ansible.builtin.set_fact:
        fwagent_entry: "{{ {'labels': labels} | combine({'address': address} if address else {}) }}"
      # A label has one value, so a host cannot be in two such groups.
      failed_when: pairs | length != dict(pairs) | length

    - name: Write the file
      run_once: true
      delegate_to: localhost
      ansible.builtin.copy:
        dest: "{{ output }}"
        mode: "0644"
        content: |
          # Written from the Ansible inventory. Edit that instead.
          inventory:
          {% for host in ansible_play_hosts_all | sort %}
          {%   set entry = hostvars[host].fwagent_entry %}
            {{ entry.labels.name | default(host) | to_json }}: {{ entry | to_json(sort_keys=true) }}
          {% endfor %}
