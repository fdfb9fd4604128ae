groups:
  - name: rouse
    rules:
      - alert: RouseRequestsFail
        expr: |
          sum by (model) (rate(rouse_requests_total{outcome=~"internal_error|model_unavailable|queue_timeout|request_ends_workers"}[5m]))
            / sum by (model) (rate(rouse_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of the requests for {{ $labels.model }} fail. `kubectl describe model` has the cause.
      - alert: RouseModelDoesNotLoad
        expr: max by (model) (increase(rouse_load_failures_total[10m])) > 0 and max by (model) (rouse_replicas) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The files of {{ $labels.model }} cannot be read or loaded. `kubectl describe model` has the cause.
      - alert: RouseModelDoesNotWake
        expr: sum by (model) (rouse_requests_waiting) > 0 and max by (model) (rouse_replicas) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Requests for {{ $labels.model }} wait, and it has no replica. See its condition Awake.
      - alert: RouseRequestsAreTurnedAway
        expr: sum by (model) (rate(rouse_requests_total{outcome="queue_full"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The queue of {{ $labels.model }} is full. Raise its maxReplicas, or its pool's maxWorkers.
      - alert: RouseQueuesAreSlow
        expr: histogram_quantile(0.95, sum by (model, le) (rate(rouse_phase_seconds_bucket{phase="queue"}[5m]))) > 20
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A twentieth of the requests for {{ $labels.model }} wait over 20 s for room. Add workers.
      - alert: RouseCallsAreInvalid
        expr: |
          sum by (model) (rate(rouse_structured_outputs_total{valid="never"}[15m]))
            / sum by (model) (rate(rouse_structured_outputs_total[15m])) > 0.02
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 2% of the calls of {{ $labels.model }} fit no schema at any attempt. Turn on its capture to see why.
