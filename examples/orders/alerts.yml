# Prometheus rules for the metrics of status.ts. None fires for a job that is only idle.
# Check a change with `promtool test rules alerts.test.yml`.
groups:
  - name: keygroups
    rules:
      # Messages wait, and none is being handled. `for` passes over the first message after a quiet time.
      - alert: PartitionStuck
        expr: keygroups_partition_lag > 0 and time() - keygroups_partition_last_progress_timestamp_seconds > 60
        for: 1m
      # Its restore, its onOpen or its closing does not end.
      - alert: PartitionNotRunning
        expr: keygroups_partition_running == 0
        for: 5m
      # It has handled messages that no checkpoint holds. Keep the 60 well above checkpointIntervalMs.
      - alert: PartitionNotCommitting
        expr: >
          keygroups_partition_handled_total > 0
          and keygroups_partition_last_progress_timestamp_seconds > keygroups_partition_last_commit_timestamp_seconds
          and time() - keygroups_partition_last_commit_timestamp_seconds > 60
        for: 2m
      - alert: MessagesPassedOver
        expr: increase(keygroups_partition_passed_over_total[5m]) > 0
      # It is out of its group, or a blocked event loop keeps it from answering.
      - alert: MemberNotReady
        expr: keygroups_ready == 0 or up{job="keygroups"} == 0
        for: 5m
