# ansible-playbook -i INVENTORY install.yml -e fwagent_source_url=URL -e fwagent_package_file=FILE
- name: Install and configure fwagent
  hosts: all
  become: true
  roles: [fwagent]
