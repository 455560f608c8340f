defaults: { inbound: deny, outbound: reject, forward: deny, published: allow }
sets:
  office: [198.51.100.0/24, "2001:db8:1::/48", 203.0.113.10-203.0.113.20]
  bad: { file: list }
rules:
  - name: db
    description: Reporting tools
    match: { port: [5432, 8000-8100], from: office }
    limit: { rate: 10/minute, per: source, burst: 3 }
  - name: block
    action: deny
    match: { from: bad, direction: [inbound, published] }
    except: [{ from: office }, { port: 22 }]
    log: true
tests:
  - { expect: allow, from: 198.51.100.7, port: 5432, labels: { role: db } }
