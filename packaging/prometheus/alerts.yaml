groups:
  - name: hostagent
    rules:
      - alert: HostagentModelDown
        expr: hostagent_group_expected == 1 and hostagent_group_serving == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The group {{ $labels.group }} on {{ $labels.instance }} doesn't answer. See `hostagent status`."
      - alert: HostagentUnreachable
        expr: up{job="hostagent"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The daemon on {{ $labels.instance }} can't be scraped. Its models may still be serving."
      - alert: HostagentSwitchFailed
        expr: increase(hostagent_switches_total{outcome="failed"}[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A {{ $labels.kind }} on {{ $labels.instance }} failed and left nothing serving. See `hostagent history`."
      - alert: HostagentRolledBack
        expr: increase(hostagent_switches_total{outcome="rolled-back"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.kind }} on {{ $labels.instance }} was rolled back. See `hostagent history`."
      - alert: HostagentGpuOverclaimed
        expr: hostagent_gpu_memory_claimed_bytes > hostagent_gpu_memory_total_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is overclaimed. See `hostagent plan`."
      - alert: HostagentFinding
        expr: hostagent_finding_open{severity=~"error|warning"} > 0
        for: 15m
        annotations:
          summary: "{{ $labels.instance }} has the finding {{ $labels.code }}. `hostagent status` gives its fix."
      - alert: HostagentRequestsTurnedAway
        expr: increase(hostagent_gateway_turned_away_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The gateway of {{ $labels.group }} on {{ $labels.instance }} refused requests that had waited."
      - alert: HostagentWontComeBack
        expr: hostagent_group_comes_back == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The group {{ $labels.group }} on {{ $labels.instance }} wouldn't start again. See `hostagent status`."
