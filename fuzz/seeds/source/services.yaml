services:
  dns: [{ protocol: udp, port: 53, source_port: 1024-65535 }, { icmp_type: ping }]
rules:
  - { name: a, match: { direction: outbound, service: [dns, ssh], to: 192.0.2.53 } }
  - { name: b, action: reject, match: { protocol: [vrrp, 47], family: ipv6 } }
  - { name: c, match: { direction: forward, interface: eth*, out_interface: [wg0, br0] } }
  - { name: d, match: { protocol: icmp, icmp_type: 3-4 } }
