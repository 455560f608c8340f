---
inventory:
  bastion-01: { address: [192.0.2.2, "2001:db8::2"], labels: { role: bastion, env: shared } }
  mon-01: { address: [192.0.2.3, "2001:db8::3"], labels: { role: monitoring, env: shared } }
  web-01: { address: [192.0.2.11, "2001:db8::11"], labels: { role: web, env: prod } }
  web-02: { address: [192.0.2.12, "2001:db8::12"], labels: { role: web, env: prod } }
  db-01: { address: [192.0.2.21, "2001:db8::21"], labels: { role: db, env: prod } }
  web-51: { address: [192.0.2.51, "2001:db8::51"], labels: { role: web, env: staging } }
  db-61: { address: [192.0.2.61, "2001:db8::61"], labels: { role: db, env: staging } }
---
defaults: { inbound: deny, forward: deny }

sets:
  office: [198.51.100.0/24, "2001:db8:1::/48"]
  bastions: { hosts: { role: bastion } }
  monitors: { hosts: { role: monitoring } }
  # In production these are the production web servers, and in staging those of staging.
  own-web: { hosts: { role: web }, same: env }
  staff: [office, bastions]

scopes:
  teams/web: { role: web }

rules:
  - { name: ping, match: { service: ping, from: [staff, monitors] } }
  - { name: node-metrics, match: { port: 9100, from: monitors } }
  - { name: ssh-from-office, hosts: { role: bastion }, match: { port: 22, from: office } }
  - name: ssh-from-bastion
    hosts: { role: { not: bastion } }
    match: { port: 22, from: bastions }
  - { name: dashboards, hosts: { role: monitoring }, match: { port: 3000, from: staff } }
---
guards:
  - name: production-data-stays-private
    hosts: { role: db, env: prod }
    expect: deny
    match: { port: 5432 }
    except: { from: own-web }

  - name: staging-is-for-staff
    hosts: { env: staging }
    expect: deny
    match: { port: [80, 443] }
    except: { from: [staff, monitors] }

  - name: monitoring-gets-in
    expect: allow
    match: { port: 9100, from: monitors }
