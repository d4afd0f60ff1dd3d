# Prometheus alert rules. The metrics are described in telemetry.md.
groups:
  - name: circuit-breaker
    rules:
      - alert: CircuitOpen
        expr: max_over_time(circuit_breaker_state[1m]) == 1 and min_over_time(circuit_breaker_state[1m]) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.service }} has been cut off on {{ $labels.instance }} for over a minute (SVC001)"
      - alert: CircuitFlapping
        expr: increase(circuit_breaker_transitions_total{to="closed"}[15m]) > 3
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.service }} keeps failing and recovering"
      - alert: CircuitProbesFailing
        expr: rate(circuit_breaker_probes_total{result="fail"}[1m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Health checks of {{ $labels.service }} are failing (SVC003)"
      - alert: CircuitServingFallbacks
        expr: sum by (service) (rate(circuit_breaker_fallbacks_total[1m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Reads of {{ $labels.service }} are answered from fallbacks (SVC004)"
      - alert: CircuitWritesFailing
        expr: increase(circuit_breaker_degradations_total{kind=~"read-only|writes-failing"}[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.service }} has stopped taking writes (SVC004)"
      - alert: CircuitSaturated
        expr: rate(circuit_breaker_rejections_total{reason="saturated"}[1m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Calls to {{ $labels.service }} find no room, though it is up"
      - alert: CircuitOverridden
        expr: circuit_breaker_mode == 1 or circuit_breaker_mode == 2
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.service }} has been held open or closed for an hour"
