# Each rule keeps fleets apart by `namespace` and `job`: give each fleet a job of its own.
groups:
  - name: toolbus
    rules:
      - alert: ToolbusAbsent
        # A fleet that was seen in the last day, or else no fleet at all.
        expr: |
          (max by (namespace, job) (max_over_time(toolbus_ready[1d])) unless max by (namespace, job) (toolbus_ready))
            or on () absent(toolbus_ready)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No executor is being scraped.
          description: See whether executors are running, and whether the NetworkPolicy lets Prometheus in.

      - alert: ToolbusNotReady
        expr: max by (namespace, job) (toolbus_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No executor is ready.
          description: An executor's /readyz gives the cause, and `toolbus doctor` the remedy.

      - alert: ToolbusLagging
        expr: sum by (namespace, job) (clamp_min(toolbus_lag - toolbus_calls_in_flight, 0)) > 1000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Calls are waiting in Kafka.
          description: Add executors, up to the partitions of the calls topic, unless the ledger is slow.

      - alert: ToolbusUnknownOutcomes
        expr: max by (namespace, job) (toolbus_unknown_outcomes) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Some writes may or may not have happened.
          description: Look each one of `toolbus unknown list` up in its backend, and settle it.

      - alert: ToolbusToolFailing
        expr: |
          sum by (namespace, job, tool) (rate(toolbus_calls_total{code=~"TOOL_FAILED|TIMEOUT|RETRYABLE|OUTCOME_UNKNOWN"}[5m]))
            / sum by (namespace, job, tool) (rate(toolbus_calls_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than a tenth of the calls to {{ $labels.tool }} fail.
          description: See its backend. `toolbus switches disable tool` keeps models from calling it meanwhile.

      - alert: ToolbusLedgerSlow
        expr: histogram_quantile(0.99, sum by (namespace, job, le) (rate(toolbus_ledger_duration_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Redis takes over 100 ms for some batches.
          description: See Redis's CPU and disk, and whether the executors are short of CPU.

      - alert: ToolbusRejectingRecords
        expr: sum by (namespace, job, reason) (rate(toolbus_rejected_records_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Records keep being rejected as {{ $labels.reason }}.
          description: A service has the wrong keys or fleet, or someone else writes to the topic. See `toolbus dead`.

      - alert: ToolbusProcessesDying
        expr: sum by (namespace, job, instance) (increase(toolbus_process_restarts_total[15m])) > 2
        labels: {severity: warning}
        annotations:
          summary: Executor processes keep dying.
          description: The log says how each ended. Signal 9 usually means that memory ran out.

      - alert: ToolbusApprovalsWaiting
        expr: max by (namespace, job) (toolbus_waiting_approvals) > 0
        for: 4h
        labels: {severity: info}
        annotations:
          summary: The approval queue has not been empty for four hours.
          description: See `toolbus approvals list`.

      - alert: ToolbusAuditAbsent
        expr: |
          max by (namespace, job) (max_over_time(toolbus_audit_lag[1d])) unless max by (namespace, job) (toolbus_audit_lag)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The forwarder is no longer being scraped.
          description: Its last log line says why it stopped. Events are lost once the topic's retention passes.

      - alert: ToolbusAuditStalled
        expr: toolbus_audit_lag > 0 and increase(toolbus_audit_shipped_total[10m]) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Audit events wait, and the sink takes none.
          description: The forwarder's log gives the cause. Events are lost once the topic's retention passes.

      - alert: ToolbusAuditDamaged
        # increase() cannot see what a new pod counted before its first scrape.
        expr: |
          increase(toolbus_audit_alerts_total[1h]) > 0
            or (max_over_time(toolbus_audit_alerts_total[1h]) > 0 unless max_over_time(toolbus_audit_alerts_total[1d] offset 1h))
        labels: {severity: critical}
        annotations:
          summary: The forwarder has found audit events altered, forged or missing.
          description: Its log and the sink have the findings. See `toolbus audit verify`.
