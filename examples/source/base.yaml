# What every host gets.
defaults: { inbound: deny, forward: deny }

sets:
  office: [198.51.100.0/24, "2001:db8:1::/48"]
  monitoring: [192.0.2.20-192.0.2.23]
  web-servers: [192.0.2.64/27, "2001:db8:0:2::/64"]
  abusers: { file: lists/abusers.txt }

rules:
  - name: ping
    match: { icmp_type: echo-request }
    limit: { rate: 10/second, per: source }

  - name: metrics
    match: { service: node-exporter, from: monitoring }

  - name: block-abusers
    action: deny
    match: { from: abusers }
    except: { from: office }
    log: true

tests:
  - { expect: allow, from: 192.0.2.21, port: 9100 }
  - { expect: deny, from: 198.51.100.7, port: 9100 }
