rule_files: [../../deploy/prometheus/alerts.yml]
tests:
  - name: a healthy fleet with long calls and one executor draining
    interval: 1m
    input_series:
      - {series: 'toolbus_ready{job="a",instance="1"}', values: 1x30}
      - {series: 'toolbus_ready{job="a",instance="2"}', values: 0x30}
      - {series: 'toolbus_lag{job="a",instance="1"}', values: 3000x30}
      - {series: 'toolbus_calls_in_flight{job="a",instance="1"}', values: 3000x30}
      - {series: 'toolbus_unknown_outcomes{job="a"}', values: 0x30}
      - {series: 'toolbus_calls_total{job="a",tool="t",code="OK"}', values: 0+100x30}
      - {series: 'toolbus_calls_total{job="a",tool="t",code="NOT_FOUND"}', values: 0+100x30}
      - {series: 'toolbus_calls_total{job="a",tool="t",code="TIMEOUT"}', values: 0+1x30}
      - {series: 'toolbus_audit_lag{job="a"}', values: 3x30}
      - {series: 'toolbus_audit_shipped_total{job="a"}', values: 0+9x30}
      - {series: 'toolbus_audit_alerts_total{job="a"}', values: 0x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}

  - name: a fleet with every trouble
    interval: 1m
    input_series:
      - {series: 'toolbus_ready{job="a"}', values: 0x300}
      - {series: 'toolbus_lag{job="a"}', values: 3000x300}
      - {series: 'toolbus_calls_in_flight{job="a"}', values: 5x300}
      - {series: 'toolbus_unknown_outcomes{job="a"}', values: 1x300}
      - {series: 'toolbus_waiting_approvals{job="a"}', values: 1x300}
      - {series: 'toolbus_calls_total{job="a",tool="t",code="TIMEOUT"}', values: 0+1x300}
      - {series: 'toolbus_ledger_duration_seconds_bucket{job="a",le="0.1"}', values: 0+1x300}
      - {series: 'toolbus_ledger_duration_seconds_bucket{job="a",le="0.25"}', values: 0+9x300}
      - {series: 'toolbus_ledger_duration_seconds_bucket{job="a",le="+Inf"}', values: 0+9x300}
      - {series: 'toolbus_rejected_records_total{job="a",reason="bad_seal"}', values: 0+1x300}
      - {series: 'toolbus_process_restarts_total{job="a"}', values: 0+1x300}
      - {series: 'toolbus_audit_lag{job="a"}', values: 3x300}
      - {series: 'toolbus_audit_shipped_total{job="a"}', values: 9x300}
      - {series: 'toolbus_audit_alerts_total{job="a"}', values: 0+1x300}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing", alertname!="ToolbusAbsent"})
        eval_time: 5h
        exp_samples: [{labels: "{}", value: 10}]
      - expr: count(ALERTS{alertstate="firing", alertname="ToolbusAbsent"})
        eval_time: 6h
        exp_samples: [{labels: "{}", value: 1}]

  - name: of two fleets, one loses its executors and the other its forwarder
    interval: 1m
    input_series:
      - {series: 'toolbus_ready{job="a"}', values: 1x10 stale}
      - {series: 'toolbus_ready{job="b"}', values: 1x60}
      - {series: 'toolbus_audit_lag{job="a",instance="old"}', values: 0x10 stale}
      - {series: 'toolbus_audit_lag{job="a",instance="new"}', values: _x13 0x60}
      - {series: 'toolbus_audit_lag{job="b"}', values: 0x10 stale}
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="ToolbusAbsent",job="a"}', value: 1}
          - {labels: '{alertname="ToolbusAuditAbsent",job="b"}', value: 1}

  - name: nothing was ever scraped
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="ToolbusAbsent"}', value: 1}]

  - name: findings before a pod's first scrape fire for an hour, and not again after a gap in scraping
    interval: 1m
    input_series:
      - {series: 'toolbus_ready{job="a"}', values: 1x200}
      - {series: 'toolbus_audit_alerts_total{job="a"}', values: _x10 12x70 stale _x20 12x100}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 13m
        exp_samples: [{labels: '{alertname="ToolbusAuditDamaged"}', value: 1}]
      - {expr: ALERTS, eval_time: 75m, exp_samples: []}
      - {expr: ALERTS, eval_time: 150m, exp_samples: []}
