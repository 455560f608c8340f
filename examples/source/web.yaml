# Owned by the web team.
hosts: { role: web }

services:
  web:
    - { protocol: tcp, port: [80, 443] }
    - { protocol: udp, port: 443 }

rules:
  - name: web
    match: { service: web }

  - name: admin-panel
    match: { port: 8443, from: office }

  - name: failover
    description: keepalived between the two edge servers
    hosts: { name: edge-* }
    match: { protocol: vrrp, from: web-servers, interface: eth0 }

tests:
  - { expect: allow, from: "2001:db8:ffff::1", port: 443, labels: { role: web } }
  - { expect: deny, from: 203.0.113.66, port: 443, labels: { role: web } }
