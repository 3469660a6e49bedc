# docs/operations.md says what to do about each.
groups:
  - name: localecb
    rules:
      - alert: LocalecbUnreachable
        expr: up{job="localecb"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.scenario }} does not answer"}
      - alert: LocalecbJournalDown
        expr: localecb_down{part="journal"} == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.scenario }} cannot record decisions or feedback"}
      - alert: LocalecbPartDown
        expr: localecb_down{part!="journal"} == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.scenario }} is running without {{ $labels.part }}"}
      - alert: LocalecbLearnerBehind
        expr: localecb_lag_seconds > 60
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.scenario }} is learning more than a minute late"}
      - alert: LocalecbVersionFailed
        expr: localecb_failed_versions > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A version of {{ $labels.scenario }} does not load"}
      - alert: LocalecbRefusing
        expr: >-
          sum by (scenario) (rate(localecb_request_seconds_count{status=~"429|5.."}[5m]))
          / sum by (scenario) (rate(localecb_request_seconds_count[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.scenario }} refuses or fails over 1% of calls"}
      - alert: LocalecbSlow
        expr: >-
          histogram_quantile(0.99, sum by (scenario, le)
          (rate(localecb_request_seconds_bucket{endpoint="rank"}[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.scenario }} takes over 100 ms for 1% of rankings"}
      - alert: LocalecbNoFeedback
        expr: >-
          localecb_feedback_outage == 1
          or (rate(localecb_decisions_total[30m]) > 1 and rate(localecb_feedback_total[30m]) == 0)
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.scenario }} gets little or no feedback"}
      - alert: LocalecbFeedbackNotJoined
        expr: >-
          sum by (scenario) (delta(localecb_join{outcome=~"late|orphaned"}[30m]))
          / sum by (scenario) (increase(localecb_feedback_total[30m])) > 0.05
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of {{ $labels.scenario }}'s feedback is late or orphaned"}
