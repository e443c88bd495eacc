# Prometheus rules for the metrics of `serve` or of `run --metrics`. See docs/monitoring.md.
groups:
  - name: coverage-engine itself
    rules:
      - alert: CoverageTargetDown
        # A target is ours if it had our metrics lately, whatever its job is called. ALERTS keeps it so during an outage.
        expr: |
          up == 0 and on (job, instance) (
            last_over_time(coverage_ledger_up[1h])
            or last_over_time(ALERTS{alertname="CoverageTargetDown"}[1h])
            or up{job=~".*coverage.*"}
          )
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} cannot be scraped, so the other rules cannot fire for it." }
      - alert: CoverageMetricsAbsent
        # Service discovery removes a dead target together with its `up`.
        expr: absent(coverage_ledger_up)
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "No target has metrics of coverage-engine. Is `serve` running?" }
      - alert: CoverageLedgerDown
        expr: coverage_ledger_up == 0
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} cannot read the ledger." }
      - alert: CoverageWorkerDown
        expr: coverage_worker_state{state=~"silent|retrying|failed|stopped"} == 1
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "The worker of {{ $labels.policy }} is {{ $labels.state }}, so nobody is declared missing." }
      - alert: CoverageClockHeld
        expr: time() - coverage_clock_timestamp_seconds > 300 and on (instance, policy, version) coverage_worker_state{state="running"} == 1
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "The clock of {{ $labels.policy }} is {{ $value | humanizeDuration }} behind. `status` names the partition." }
      - alert: CoverageWorkerTroubled
        expr: coverage_worker_problems > 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "The worker of {{ $labels.policy }} reports a problem. `status` says which." }
      - alert: CoverageWebhookDisabled
        expr: coverage_outlet_disabled == 1
        labels: { severity: critical }
        annotations: { summary: "The {{ $labels.outlet }} of {{ $labels.policy }} answered 410, and gets no alerts." }
  - name: what coverage-engine sees
    rules:
      - alert: CoverageBelowTarget
        # A contract with no target must be complete.
        expr: |
          (coverage_window_expected{window="stable"} - coverage_window_missing{window="stable"})
            / (coverage_window_expected{window="stable"} > 0)
            < on (instance, policy, version, contract) coverage_target_ratio
          or
          1 - (coverage_window_missing{window="stable"} > 0) / coverage_window_expected{window="stable"}
            unless on (instance, policy, version, contract) coverage_target_ratio
        labels: { severity: warning }
        annotations: { summary: "The latest stable window of {{ $labels.contract }} has {{ $value | humanizePercentage }} of what it expects." }
      - alert: CoverageFlowStale
        expr: coverage_flow_fresh == 0 unless on (instance, policy, version) coverage_history_sealed == 1
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "The flow {{ $labels.flow }} is stale, or has never been observed." }
      - alert: CoverageFlowUnbooked
        expr: coverage_flows{state="unbooked"} > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.policy }} has a flow with no booking. `gate` names it." }
      - alert: CoverageRecordsRefused
        expr: increase(coverage_records_total{outcome=~"refused|collisions"}[15m]) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.policy }} has new {{ $labels.outcome }} records. `export refused` lists them." }
      - alert: CoverageSourceGap
        expr: increase(coverage_findings_total{kind="source_gap"}[1h]) > 0
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.policy }} has lost records that it never read, so some verdicts are unknown." }
