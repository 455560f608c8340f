# yaml-language-server: $schema=/usr/share/fwagent/schemas/source.json
hosts: { role: db }
defaults: { outbound: reject }

rules:
  - { name: postgres, match: { port: 5432, from: own-web } }
  - { name: postgres-metrics, match: { port: 9187, from: monitors } }
  - { name: postgres-by-hand, hosts: { env: staging }, match: { port: 5432, from: bastions } }
  # The agent itself needs these two, to fetch this source.
  - { name: dns, match: { direction: outbound, service: dns } }
  - { name: git, match: { direction: outbound, port: 443, to: 203.0.113.10 } }
