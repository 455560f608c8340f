# yaml-language-server: $schema=/usr/share/fwagent/schemas/source.json
# What every host gets.
defaults: { inbound: deny, forward: deny }

sets:
  office: [198.51.100.0/24, "2001:db8:1::/48"]
  bastions: { hosts: { role: bastion } }
  monitors: { hosts: { role: monitoring } }
  # In production these are the production web servers, and in staging those of staging.
  own-web: { hosts: { role: web }, same: env }
  staff: [office, bastions]

# The web team can merge what it likes in its folder: that reaches only its own hosts.
scopes:
  teams/web: { role: web }

rules:
  - { name: ping, match: { service: ping, from: [staff, monitors] } }
  - { name: node-metrics, match: { port: 9100, from: monitors } }
  # The default pin opens port 22 to everyone. Narrow it in each host's config, or these two add nothing.
  - { name: ssh-from-office, hosts: { role: bastion }, match: { port: 22, from: office } }
  - name: ssh-from-bastion
    hosts: { role: { not: bastion } }
    match: { port: 22, from: bastions }
  - { name: dashboards, hosts: { role: monitoring }, match: { port: 3000, from: staff } }
