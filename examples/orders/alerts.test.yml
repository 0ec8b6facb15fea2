rule_files: [alerts.yml]
tests:
  - name: one partition of three hangs, while one is busy and one is idle
    interval: 1m
    input_series:
      - { series: 'keygroups_partition_lag{partition="0"}', values: 0+100x10 }
      - { series: 'keygroups_partition_last_progress_timestamp_seconds{partition="0"}', values: 0x10 }
      - { series: 'keygroups_partition_lag{partition="1"}', values: 500x10 }
      - { series: 'keygroups_partition_last_progress_timestamp_seconds{partition="1"}', values: 0+60x10 }
      - { series: 'keygroups_partition_lag{partition="2"}', values: 0x10 }
      - { series: 'keygroups_partition_last_progress_timestamp_seconds{partition="2"}', values: 0x10 }
    alert_rule_test:
      - { eval_time: 3m, alertname: PartitionStuck, exp_alerts: [exp_labels: { partition: '0' }] }

  - name: a job is idle for an hour, and a scrape then catches its first message
    interval: 1m
    input_series:
      - { series: keygroups_ready, values: 1x70 }
      - { series: keygroups_partition_running, values: 1x70 }
      - { series: keygroups_partition_lag, values: 0x59 1 0x9 }
      - { series: keygroups_partition_handled_total, values: 7x60 8x9 }
      - { series: keygroups_partition_passed_over_total, values: 1x70 }
      - { series: keygroups_partition_last_progress_timestamp_seconds, values: 0x60 3655x9 }
      - { series: keygroups_partition_last_commit_timestamp_seconds, values: 5x61 3665x8 }
    promql_expr_test:
      - { eval_time: 70m, expr: 'count_over_time(ALERTS{alertstate="firing"}[70m])', exp_samples: [] }

  - name: one partition cannot commit, one never ends its restore, and one meets a bad message
    interval: 1m
    input_series:
      - { series: keygroups_ready, values: 0x10 }
      - { series: 'keygroups_partition_handled_total{partition="0"}', values: 0+9x10 }
      - { series: 'keygroups_partition_last_progress_timestamp_seconds{partition="0"}', values: 0+60x10 }
      - { series: 'keygroups_partition_last_commit_timestamp_seconds{partition="0"}', values: 0x10 }
      - { series: 'keygroups_partition_running{partition="1"}', values: 0x10 }
      - { series: 'keygroups_partition_passed_over_total{partition="2"}', values: 0x4 1x5 }
    alert_rule_test:
      - { eval_time: 6m, alertname: PartitionNotCommitting, exp_alerts: [exp_labels: { partition: '0' }] }
      - { eval_time: 6m, alertname: PartitionNotRunning, exp_alerts: [exp_labels: { partition: '1' }] }
      - { eval_time: 6m, alertname: MessagesPassedOver, exp_alerts: [exp_labels: { partition: '2' }] }
      - { eval_time: 6m, alertname: MemberNotReady, exp_alerts: [exp_labels: {}] }
