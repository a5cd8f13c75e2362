groups:
  - name: vllm-qaic
    rules:
      - alert: QaicChipLost
        # A server that has lost its chip soon ends, and its series with it.
        expr: min_over_time(qaic:chip_ready[5m]) == 0
        labels: {severity: critical}
        annotations:
          summary: "Chip {{ $labels.chip }} of {{ $labels.instance }} is not ready. Run `vllm-qaic doctor` there."
      - alert: QaicServerLost
        # It may have ended before a scrape saw why.
        expr: up == 0 and on (job, instance) last_over_time(qaic:build_info[1h])
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has stopped answering."
      - alert: QaicModelDown
        expr: qaic:model_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The resident model {{ $labels.model_name }} is down. /health says why."
      - alert: QaicLogitsNotFinite
        expr: increase(qaic:overflowed_requests_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} gives values that are not numbers. `vllm-qaic eval` finds the overflow."
      - alert: QaicSlotsFull
        expr: qaic:slot_usage_perc >= 1 and on (job, instance, model_name, engine) vllm:num_requests_waiting > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.model_name }} wait for a slot. Add replicas, or raise max_num_seqs."
      - alert: QaicWastedPadding
        # An idle card loses nothing by it.
        expr: >-
          rate(qaic:padded_multiply_adds_total[5m]) / rate(qaic:multiply_adds_total[5m]) > 0.75
          and rate(qaic:device_busy_seconds_total[5m]) > 0.5
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Most of the work for {{ $labels.model_name }} is padding. Fit its shapes to the traffic."
