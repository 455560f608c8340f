defaults: { inbound: deny }

rules:
  - { name: ping, match: { icmp_type: echo-request } }
  - { name: web, match: { port: [80, 443] }, hosts: { role: web } }
  - { name: old-admin, match: { port: 8443 } }
