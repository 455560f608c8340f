- name: Upload the package
  ansible.builtin.copy:
    src: "{{ fwagent_package_file }}"
    dest: /var/cache/fwagent{{ fwagent_package_file | splitext | last }}
    mode: "0644"

- name: Install the .deb
  ansible.builtin.apt:
    deb: /var/cache/fwagent.deb
  when: fwagent_package_file.endswith('.deb')

- name: Install the .rpm
  ansible.builtin.dnf:
    name: /var/cache/fwagent.rpm
    # `make packages` signs nothing.
    disable_gpg_check: true
  when: fwagent_package_file.endswith('.rpm')
