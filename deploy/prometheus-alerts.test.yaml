# promtool test rules deploy/prometheus-alerts.test.yaml
rule_files: [prometheus-alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a healthy job, and one that runs its --on-success command, raise nothing
    interval: 1m
    input_series:
      - {series: 'up{job="failslow"}', values: 1x60}
      - {series: 'failslow_slowdown_ratio{cause="compute"}', values: 1x20 2x5 1x35}
      - {series: 'failslow_last_step_timestamp_seconds{job="a"}', values: 0+60x60}
      - {series: 'failslow_step_seconds{job="a"}', values: 2x60}
      - {series: 'failslow_last_step_timestamp_seconds{job="b"}', values: 0x60}
      - {series: 'failslow_step_seconds{job="b"}', values: 2x60}
      - {series: 'failslow_state{job="b",state="finishing"}', values: 1x60}
      - {series: 'failslow_state{job="a",state="starting"}', values: 1x5 0x55}
      - {series: 'failslow_events_total{event="worker_failed"}', values: 0x10 2x50}
      - {series: 'failslow_events_total{event="checkpoint_failed"}', values: 0x60}
    promql_expr_test:
      - {expr: 'max_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 1h, exp_samples: []}

  - name: each kind of trouble raises its alert
    interval: 1m
    input_series:
      - {series: 'up{job="failslow",instance="node0:9400"}', values: 1x20 0x100}
      - {series: 'failslow_slowdown_ratio{cause="compute"}', values: 1.5x40}
      - {series: 'failslow_slow_rank{rank="3",host="gpu-7",cause="compute"}', values: 1x40}
      - {series: failslow_last_step_timestamp_seconds, values: 0x40}
      - {series: failslow_step, values: 1x40}
      - {series: 'failslow_state{state="waiting"}', values: 1x40}
      - {series: 'failslow_events_total{event="worker_failed"}', values: 0x10 2x30}
      - {series: 'failslow_events_total{event="hang_detected"}', values: 0x20 1x20}
      - {series: 'failslow_events_total{event="checkpoint_failed"}', values: 0x20 1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="FailslowSlowdown"}', value: 1}
          - {labels: '{alertname="FailslowSlowRank"}', value: 1}
          - {labels: '{alertname="FailslowNoProgress"}', value: 1}
          - {labels: '{alertname="FailslowNotStarted"}', value: 1}
          - {labels: '{alertname="FailslowRepeatedFailures"}', value: 1}
          - {labels: '{alertname="FailslowCheckpointTrouble"}', value: 1}
          - {labels: '{alertname="FailslowUnreachable"}', value: 1}
    alert_rule_test:
      - alertname: FailslowSlowRank
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, rank: "3", host: gpu-7, cause: compute}
            exp_annotations:
              summary: Rank 3 on gpu-7 is slow (compute)
              description: Check the host, even if work has been moved off it.
      - {alertname: FailslowUnreachable, eval_time: 100m, exp_alerts: []}
