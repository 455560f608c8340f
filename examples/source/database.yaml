# Owned by the database team. These hosts may only call out to what is listed here.
hosts: { role: db }

defaults: { outbound: reject }

rules:
  - name: postgres
    match: { service: postgres, from: web-servers }

  - name: postgres-from-office
    description: Reporting tools
    match: { service: postgres, from: office }
    limit: { rate: 10/minute, per: source }

  - name: resolver-and-clock
    match: { direction: outbound, service: [dns, ntp], to: 192.0.2.53 }

  - name: git-and-packages
    description: The agent pulls this source from here
    match: { direction: outbound, service: https, to: 192.0.2.80/30 }

tests:
  - { expect: allow, from: 192.0.2.70, port: 5432, labels: { role: db } }
  - { expect: deny, from: 192.0.2.70, port: 5432, labels: { role: web } }
  - { expect: reject, direction: outbound, to: 203.0.113.1, port: 443, labels: { role: db } }
