# Prometheus alerts. They expect a scrape job named `raypool`, as shown in docs/operations.md.
groups:
  - name: raypool
    rules:
      - alert: RaypoolDown
        expr: up{job="raypool"} == 0 or absent(up{job="raypool"})
        for: 2m
        annotations: {summary: "The pool does not answer, or the scrape lacks its API key."}
      - alert: RaypoolUnhealthy
        expr: raypool_healthy == 0
        for: 2m
        annotations: {summary: A role has no actor.}
      - alert: RaypoolWeightsFailed
        expr: raypool_weights_failed == 1
        for: 2m
        annotations: {summary: "A weight update failed, and nothing is served until it is sent again."}
      - alert: RaypoolEnginesBehind
        expr: >-
          raypool_actors_ready{role="engine"} == 0 and raypool_actors_wanted > 0
          and ignoring (role) raypool_healthy == 1
        for: 2m
        annotations: {summary: "Every engine lacks the current weights, and a trainer must send them again."}
      - alert: RaypoolActorsMissing
        expr: raypool_actors_ready < raypool_actors_wanted
        for: 15m
        annotations: {summary: "A replacement cannot start, or has no node. See `raypool status`."}
      - alert: RaypoolRestarting
        expr: increase(raypool_restarts_total[1h]) > 3
        annotations: {summary: Something keeps killing actors.}
      - alert: RaypoolRequestsFailing
        expr: rate(raypool_responses_total{status=~"429|5.."}[5m]) > 0
        annotations: {summary: Requests are refused or fail.}
