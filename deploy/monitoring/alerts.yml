# Prometheus rules. Every worker reports the same figures from the ledger, hence max and not sum.
groups:
  - name: toolfleet
    rules:
      - alert: ToolfleetUnknownOutcome
        expr: max by (fleet, tool) (toolfleet_unknown_calls) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} calls to {{ $labels.tool }} may or may not have taken effect"
          description: List them with `toolfleet calls --state unknown`, look upstream, then `toolfleet resolve`.
      - alert: ToolfleetUndoOrResultWrong
        expr: sum by (fleet, kind) (increase(toolfleet_alarms_total{kind!="unknown"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "A write stands that should not ({{ $labels.kind }})"
          description: Search the log for "needs attention", then `toolfleet show` the call.
      - alert: ToolfleetNoReadyWorker
        expr: >-
          max by (fleet) (max_over_time(toolfleet_worker_ready[1d]))
          unless max by (fleet) (toolfleet_worker_ready) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No worker of {{ $labels.fleet }} is ready"
          description: Run `toolfleet doctor`.
      - alert: ToolfleetBacklogIsOld
        expr: max by (fleet, queue) (toolfleet_backlog_age_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Calls on {{ $labels.queue }} have waited {{ $value | humanizeDuration }} for a slot"
          description: The queue has too few workers, or none. See `toolfleet status`.
      - alert: ToolfleetToolIsFailing
        expr: >-
          sum by (fleet, tool) (rate(toolfleet_calls_total{status="failed"}[10m]))
          / sum by (fleet, tool) (rate(toolfleet_calls_total{status=~"failed|succeeded"}[10m])) > 0.2
          and sum by (fleet, tool) (increase(toolfleet_calls_total{status="failed"}[10m])) >= 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.tool }} fail"
          description: "Run `toolfleet calls --state failed --tool {{ $labels.tool }}`."
      - alert: ToolfleetCallsAreHeld
        expr: max by (fleet, queue) (toolfleet_held_calls) > 100
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Limits or resources hold {{ $value }} calls on {{ $labels.queue }}"
          description: More workers will not help. `toolfleet status` names the limit.
      - alert: ToolfleetApprovalIsWaiting
        expr: max by (fleet) (toolfleet_pending_approval_age_seconds) > 1800
        labels: {severity: warning}
        annotations:
          summary: "A call has waited {{ $value | humanizeDuration }} for approval"
          description: Run `toolfleet approvals list`.
      - alert: ToolfleetMessagesSetAside
        expr: sum by (fleet) (increase(toolfleet_messages_set_aside_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.fleet }} could not use some messages"
          description: Something else publishes to the fleet's queues, or a producer is newer than every worker.
