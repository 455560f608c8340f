# Alert rules for fwagent's metrics. Add this file to `rule_files` in prometheus.yml.
groups:
  - name: fwagent
    rules:
      - alert: FwagentRuleCountDrop
        # 5 is the default of reconcile.prune.alert_threshold.
        expr: max_over_time(fwagent_rules[15m]) - fwagent_rules > 5
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} lost {{ $value }} {{ $labels.direction }} firewall rules"
          description: "`fwagent log` shows who removed them. `fwagent rollback` brings them back."

      - alert: FwagentPinBlocked
        # A ban on some sources lets others through, so it does not count.
        expr: >-
          increase(fwagent_pin_arrived_packets_total[5m]) > 0
          and increase(fwagent_pin_passed_packets_total[5m]) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "No connection to the pin {{ $labels.pin }} gets through on {{ $labels.instance }}"
          description: "Another nftables table, iptables-legacy or a full connection table drops them. See `fwagent status`."

      - alert: FwagentConntrackFull
        expr: fwagent_conntrack_entries / fwagent_conntrack_limit >= 0.9 and fwagent_conntrack_limit > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The connection table of {{ $labels.instance }} is nearly full"
          description: "A full table drops new connections, pins included. Raise net.netfilter.nf_conntrack_max."

      - alert: FwagentAlertsUndelivered
        # A webhook is tried for about 5 minutes.
        expr: fwagent_undelivered_alerts > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Alerts from {{ $labels.instance }} did not reach its alert {{ $labels.receiver }}"
          description: "`fwagent status` names them, and says why."

      - alert: FwagentDrift
        expr: fwagent_drift_items > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has firewall rules that are not in git"
          description: "They keep working. Add them to the source, or approve their removal."

      - alert: FwagentPlanWaiting
        expr: fwagent_staged_age_seconds > 24 * 3600
        labels:
          severity: warning
        annotations:
          summary: "A firewall change on {{ $labels.instance }} has waited over a day for approval"
          description: "`fwagent status` shows the change and how to approve it."

      - alert: FwagentSyncStale
        expr: time() - fwagent_last_sync_success_timestamp_seconds > 15 * 60
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has not synced its firewall for over 15 minutes"
          description: "The rules stay as they are. `fwagent status` shows the error."

      - alert: FwagentHeld
        expr: fwagent_held == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is held and takes no firewall changes"
          description: "Fix the source, or run `fwagent resume`."
