# promtool test rules fwagent.rules.test.yml
rule_files: [fwagent.rules.yml]
evaluation_interval: 1m

tests:
  - name: a fall from 40 rules to 34 alerts, and one to 35 does not
    interval: 1m
    input_series:
      - { series: 'fwagent_rules{instance="a", direction="inbound"}', values: 40x4 34x30 }
      - { series: 'fwagent_rules{instance="b", direction="inbound"}', values: 40x4 35x30 }
    alert_rule_test:
      - { alertname: FwagentRuleCountDrop, eval_time: 4m }
      - alertname: FwagentRuleCountDrop
        eval_time: 5m
        exp_alerts:
          - exp_labels: { instance: a, direction: inbound, severity: critical }
            exp_annotations:
              summary: a lost 6 inbound firewall rules
              description: "`fwagent log` shows who removed them. `fwagent rollback` brings them back."
      - { alertname: FwagentRuleCountDrop, eval_time: 25m }

  - name: a blocked pin alerts, and a partial ban or an idle pin does not
    interval: 1m
    input_series:
      - { series: 'fwagent_pin_arrived_packets_total{instance="a", pin="blocked"}', values: 0+9x10 }
      - { series: 'fwagent_pin_passed_packets_total{instance="a", pin="blocked"}', values: 0x10 }
      - { series: 'fwagent_pin_arrived_packets_total{instance="a", pin="ban"}', values: 0+9x10 }
      - { series: 'fwagent_pin_passed_packets_total{instance="a", pin="ban"}', values: 0+1x10 }
      - { series: 'fwagent_pin_arrived_packets_total{instance="a", pin="idle"}', values: 7x10 }
      - { series: 'fwagent_pin_passed_packets_total{instance="a", pin="idle"}', values: 7x10 }
    promql_expr_test:
      - expr: count by (alertname, pin) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{ labels: '{alertname="FwagentPinBlocked", pin="blocked"}', value: 1 }]

  - name: drift, a waiting plan, a stale sync and a hold alert only once they have lasted
    interval: 1m
    input_series:
      - { series: 'fwagent_drift_items{instance="bad"}', values: 3x70 }
      - { series: 'fwagent_drift_items{instance="good"}', values: 3x5 0x65 }
      - { series: 'fwagent_staged_age_seconds{instance="bad"}', values: 84000+60x70 }
      - { series: 'fwagent_staged_age_seconds{instance="good"}', values: 0+60x70 }
      - { series: 'fwagent_last_sync_success_timestamp_seconds{instance="bad"}', values: 0x70 }
      - { series: 'fwagent_last_sync_success_timestamp_seconds{instance="good"}', values: 0+60x70 }
      - { series: 'fwagent_held{instance="bad"}', values: 1x70 }
      - { series: 'fwagent_held{instance="good"}', values: 1x30 0x40 }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 10m }
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples:
          - { labels: '{alertname="FwagentDrift", instance="bad"}', value: 1 }
          - { labels: '{alertname="FwagentPlanWaiting", instance="bad"}', value: 1 }
          - { labels: '{alertname="FwagentSyncStale", instance="bad"}', value: 1 }
          - { labels: '{alertname="FwagentHeld", instance="bad"}', value: 1 }

  - name: a nearly full connection table and a lost alert alert, and a passing failure does not
    interval: 1m
    input_series:
      - { series: 'fwagent_conntrack_entries{instance="bad"}', values: 900x15 }
      - { series: 'fwagent_conntrack_limit{instance="bad"}', values: 1000x15 }
      - { series: 'fwagent_conntrack_entries{instance="good"}', values: 899x15 }
      - { series: 'fwagent_conntrack_limit{instance="good"}', values: 1000x15 }
      - { series: 'fwagent_conntrack_entries{instance="unlimited"}', values: 900x15 }
      - { series: 'fwagent_conntrack_limit{instance="unlimited"}', values: 0x15 }
      - { series: 'fwagent_undelivered_alerts{instance="bad", receiver="webhook"}', values: 1x15 }
      - { series: 'fwagent_undelivered_alerts{instance="good", receiver="webhook"}', values: 0x9 1x5 }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="FwagentConntrackFull", instance="bad"}', value: 1 }
          - { labels: '{alertname="FwagentAlertsUndelivered", instance="bad"}', value: 1 }
