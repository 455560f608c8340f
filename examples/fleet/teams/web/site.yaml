# yaml-language-server: $schema=/usr/share/fwagent/schemas/source.json
# This needs no `hosts`, because the folder is scoped to the web servers.
services:
  site: { port: [80, 443] }

rules:
  - { name: site, hosts: { env: prod }, match: { service: site } }
  - { name: preview, hosts: { env: staging }, match: { service: site, from: [staff, monitors] } }
  - { name: cache, match: { port: 6379, from: own-web } }
  - { name: old-admin, match: { port: 8443, from: staff } }
