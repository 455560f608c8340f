# yaml-language-server: $schema=/usr/share/fwagent/schemas/source.json
# A host's config needs no labels: it finds its entry here by its hostname.
inventory:
  bastion-01: { address: [192.0.2.2, "2001:db8::2"], labels: { role: bastion, env: shared } }
  mon-01: { address: [192.0.2.3, "2001:db8::3"], labels: { role: monitoring, env: shared } }
  web-01: { address: [192.0.2.11, "2001:db8::11"], labels: { role: web, env: prod } }
  web-02: { address: [192.0.2.12, "2001:db8::12"], labels: { role: web, env: prod } }
  db-01: { address: [192.0.2.21, "2001:db8::21"], labels: { role: db, env: prod } }
  web-51: { address: [192.0.2.51, "2001:db8::51"], labels: { role: web, env: staging } }
  db-61: { address: [192.0.2.61, "2001:db8::61"], labels: { role: db, env: staging } }
