# promtool test rules tests/alerts.yaml
rule_files: [../cluster/alerts.yaml]
tests:
  - name: a sound pool
    interval: 1m
    input_series:
      - {series: 'up{job="raypool"}', values: 1+0x30}
      - {series: raypool_healthy, values: 1 0 1+0x28}
      - {series: raypool_weights_failed, values: 0 1 0+0x28}
      - {series: 'raypool_actors_ready{role="engine"}', values: 2 1+0x9 2+0x19}
      - {series: 'raypool_actors_wanted{role="engine"}', values: 2+0x30}
      - {series: 'raypool_restarts_total{role="engine"}', values: 0 1+0x29}
      - {series: 'raypool_responses_total{status="400"}', values: 0+5x30}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: []}

  - name: the whole pool goes down
    interval: 1m
    input_series: [{series: 'up{job="raypool"}', values: 1 0+0x9}]
    promql_expr_test:
      - &down
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{alertname="RaypoolDown"}', value: 1}]

  - name: its target has vanished
    interval: 1m
    promql_expr_test: [*down]

  - name: the first burst of a status, and every other fault
    interval: 1m
    input_series:
      - {series: 'up{job="raypool"}', values: 1+0x30}
      - {series: raypool_healthy, values: 0+0x30}
      - {series: raypool_weights_failed, values: 1+0x30}
      - {series: 'raypool_actors_ready{role="engine"}', values: 0+0x30}
      - {series: 'raypool_actors_wanted{role="engine"}', values: 2+0x30}
      - {series: 'raypool_restarts_total{role="engine"}', values: 0+1x30}
      - {series: 'raypool_responses_total{status="429"}', values: 0+0x18 40+0x11}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="RaypoolUnhealthy"}', value: 1}
          - {labels: '{alertname="RaypoolWeightsFailed"}', value: 1}
          - {labels: '{alertname="RaypoolActorsMissing"}', value: 1}
          - {labels: '{alertname="RaypoolRestarting"}', value: 1}
          - {labels: '{alertname="RaypoolRequestsFailing"}', value: 1}
