# ansible-playbook -i INVENTORY approve.yml -e approval=$PWD/CHG-1042.yaml -e commit=4be1f09
#
# Rolls one approval file out in batches. No batch starts after a host has failed, is held, or has not
# caught up with the source. `-e may_wait=true` lets other changes go on waiting.
- name: Roll an approval out
  hosts: all
  become: true
  gather_facts: false
  serial: "{{ batches | default([1, '10%', '25%']) }}"
  any_errors_fatal: true
  vars:
    named: >-
      {{ lookup('ansible.builtin.file', approval) | from_yaml | dict2items
      | selectattr('key', 'in', ['plan', 'items']) | map(attribute='value') | flatten }}
    placed: /etc/fwagent/approvals/{{ approval | basename | splitext | first }}.yaml

  tasks:
    - name: Bring the host to the commit, unless it is held
      ansible.builtin.command: fwagent sync --json --require-commit {{ commit | quote }}
      register: before
      # 3: something waits for a person, as it should.
      failed_when: before.rc not in [0, 3] or (before.stdout | from_json).held
      changed_when: before.rc in [0, 3] and (before.stdout | from_json).changed

    - name: Place the approval
      ansible.builtin.copy:
        src: "{{ approval }}"
        dest: "{{ placed }}"
        owner: root
        group: root
        mode: "0644"

    # The daemon acts on the file by itself, so this mostly just reads the outcome.
    - name: Apply it, and wait for the host's probes
      ansible.builtin.command: fwagent sync --json
      register: after
      until: not (after.stdout | from_json).verifying
      retries: 30
      delay: 2
      failed_when: after.rc not in [0, 3] or (after.stdout | from_json).held
      changed_when: after.rc in [0, 3] and (after.stdout | from_json).changed

    - name: Check that nothing it names still waits, and that the host has caught up
      vars:
        report: "{{ after.stdout | from_json }}"
        ruling: "{{ report.approvals | selectattr('file', 'eq', placed) | first }}"
        waiting: "{{ [report.staged.plan] + report.staged['items'] | map(attribute='id') | list if report.staged else [] }}"
        behind: "{{ report.staged['items'] | rejectattr('kind', 'in', ['drift', 'unpin']) | map(attribute='name') | list if report.staged else [] }}"
      when: ruling.state != 'not-for-this-host'
      ansible.builtin.assert:
        that:
          - ruling.state in ['spent', 'waiting']
          - named | map('string') | intersect(waiting) | length == 0
          - behind | length == 0 or may_wait | default(false) | bool
        fail_msg: "{{ ruling.state }}: {{ ruling.reason }}. Still waiting: {{ behind | join(', ') or 'nothing from the source' }}"
        quiet: true

    # An open connection outlives the rule that let it in, so only a new one proves anything.
    - name: Close the connection
      ansible.builtin.meta: reset_connection

    - name: Log in afresh
      ansible.builtin.ping:

    - name: Keep a change that has `confirm_within`
      ansible.builtin.command: fwagent confirm
      when: (after.stdout | from_json).confirm_by is not none
      changed_when: true
