# yaml-language-server: $schema=/usr/share/fwagent/schemas/config.json
# /etc/fwagent/config.yaml for a web server. Only `source` is required: see docs/config.md.
source:
  url: https://git.example.org/ops/firewall.git
  branch: main
  interval: 60s
  token_file: /etc/fwagent/token

host:
  labels: { role: web, site: ams }

reconcile:
  prune:
    alert_threshold: 5
    approval_ttl: 24h
  # No source, approval or rollback closes these.
  protect:
    - name: management-access
      match: { port: 22, direction: inbound }
    - name: health-check
      match: { port: 8080, from: [192.0.2.0/28, "2001:db8:0:1::/64"] }
  snapshot:
    retain: 10

# An apply that breaks one of these is undone.
verify:
  - { name: database, tcp: "192.0.2.10:5432" }
  - { name: application, http: "http://127.0.0.1:8080/healthz", timeout: 2s }

alerts:
  command: [logger, --tag, fwagent-alert]
  # A plan that is approved within this time sends no alert.
  after: 30m

metrics:
  listen: 127.0.0.1:9750
