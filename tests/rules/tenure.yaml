# Owners, counters and agents that come and go.
rule_files: [../../src/gpuwarden/assets/rules/recording.yaml]
evaluation_interval: 1m
tests:
  - name: a new owner inherits nothing, and the old one's series end
    interval: 1m
    input_series:
      - series: gpuwarden_device_up{UUID="A"}
        values: 1x6
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A"}
        values: 0+60x6
      - series: gpuwarden_device_share_ratio{UUID="A"}
        values: 1x6
      - series: gpuwarden_device_allocated{UUID="A"}
        values: 1x6
      - series: gpuwarden_device_memory_used_bytes{UUID="A"}
        values: 1x6
      - series: gpuwarden_device_busy_seconds_total{UUID="A"}
        values: 0 54 108 135 135 135 135
      - series: gpuwarden_board_energy_joules_total{UUID="A"}
        values: 0 36000 72000 93000 99000 105000 111000
      - series: gpuwarden_owner_info{UUID="A",source="slurm",job_id="1"}
        values: 1 1 1 stale
      - series: gpuwarden_owner_info{UUID="A",source="slurm",job_id="2"}
        values: _ _ _ 1 1 1 stale
    promql_expr_test:
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{owner="1"}', value: 0.9}
      - expr: round(sum by (owner) (gpuwarden:owner:gpus), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{owner="2"}', value: 1}
      - expr: gpuwarden:owner:activity_ratio
        eval_time: 3m
        exp_samples: []
      - expr: gpuwarden:owner:estimated_power_watts
        eval_time: 3m
        exp_samples: []
      # The board has no gap.
      - expr: round(sum by (UUID) (gpuwarden:board:power_watts), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{UUID="A"}', value: 350}
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 4m
        exp_samples:
          - {labels: '{owner="2"}', value: 0}
      - expr: round(sum by (owner) (gpuwarden:owner:estimated_power_watts), 0.001)
        eval_time: 4m
        exp_samples:
          - {labels: '{owner="2"}', value: 100}
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 5m
        exp_samples:
          - {labels: '{owner="2"}', value: 0}
      - expr: gpuwarden:owner:activity_ratio
        eval_time: 6m
        exp_samples: []
      - expr: gpuwarden:owner:estimated_power_watts
        eval_time: 6m
        exp_samples: []
      - expr: gpuwarden:owner:memory_used_bytes
        eval_time: 6m
        exp_samples: []
      - expr: gpuwarden:owner:gpus
        eval_time: 6m
        exp_samples: []

  - name: a device that was free until now is not called idle
    interval: 1m
    input_series:
      - series: gpuwarden_device_up{UUID="A"}
        values: 1x3
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A"}
        values: 0+60x3
      - series: gpuwarden_device_share_ratio{UUID="A"}
        values: 1x3
      - series: gpuwarden_device_allocated{UUID="A"}
        values: 0 0 1 1
      - series: gpuwarden_device_busy_seconds_total{UUID="A"}
        values: "0x3"
      - series: gpuwarden_owner_info{UUID="A",source="slurm",job_id="1"}
        values: _ _ 1 1
    promql_expr_test:
      - expr: gpuwarden:device:idle
        eval_time: 2m
        exp_samples: []
      - expr: round(sum by () (gpuwarden:node:unmeasured_gpus), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{}', value: 1}
      - expr: round(sum by () (gpuwarden:node:idle_gpus), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{}', value: 1}

  - name: the figure follows the last two minutes, and stops at 1
    interval: 1m
    input_series:
      - series: gpuwarden_device_up{UUID="A"}
        values: 1x6
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A"}
        values: 0+60x6
      - series: gpuwarden_device_share_ratio{UUID="A"}
        values: 1x6
      - series: gpuwarden_device_busy_seconds_total{UUID="A"}
        values: 0 0 0 0 0 60 125
      - series: gpuwarden_owner_info{UUID="A",source="slurm",job_id="1"}
        values: 1x6
    promql_expr_test:
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 5m
        exp_samples:
          - {labels: '{owner="1"}', value: 0.5}
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 6m
        exp_samples:
          - {labels: '{owner="1"}', value: 1}

  - name: unmeasured time and a restart of the agent are not idle time
    interval: 1m
    input_series:
      - series: gpuwarden_device_up{UUID="A"}
        values: 1x8
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A"}
        values: 0+60x8
      - series: gpuwarden_device_share_ratio{UUID="A"}
        values: 1x8
      - series: gpuwarden_device_busy_seconds_total{UUID="A"}
        values: 500 554 stale 560 614 668 9 63 117
      - series: gpuwarden_owner_info{UUID="A",source="slurm",job_id="1"}
        values: 1x8
    promql_expr_test:
      - expr: gpuwarden:owner:activity_ratio
        eval_time: 2m
        exp_samples: []
      - expr: gpuwarden:owner:activity_ratio
        eval_time: 3m
        exp_samples: []
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 4m
        exp_samples:
          - {labels: '{owner="1"}', value: 0.9}
      - expr: gpuwarden:owner:activity_ratio
        eval_time: 6m
        exp_samples: []
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 7m
        exp_samples:
          - {labels: '{owner="1"}', value: 0.9}
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 8m
        exp_samples:
          - {labels: '{owner="1"}', value: 0.9}

  - name: a replaced agent's series linger, with an owner that has left
    interval: 1m
    input_series:
      - series: gpuwarden_device_up{UUID="A",instance="old"}
        values: 1x1
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A",instance="old"}
        values: 0 60
      - series: gpuwarden_device_share_ratio{UUID="A",instance="old"}
        values: 1x1
      - series: gpuwarden_device_allocated{UUID="A",instance="old"}
        values: 1x1
      - series: gpuwarden_device_memory_used_bytes{UUID="A",instance="old"}
        values: 7x1
      - series: gpuwarden_device_busy_seconds_total{UUID="A",instance="old"}
        values: 500 554
      - series: gpuwarden_board_energy_joules_total{UUID="A",instance="old"}
        values: 0 6000
      - series: gpuwarden_owner_info{UUID="A",instance="old",source="slurm",job_id="1"}
        values: 1x1
      - series: gpuwarden_device_up{UUID="A",instance="new"}
        values: _ _ 1 1
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A",instance="new"}
        values: _ _ 120 180
      - series: gpuwarden_device_share_ratio{UUID="A",instance="new"}
        values: _ _ 1 1
      - series: gpuwarden_device_allocated{UUID="A",instance="new"}
        values: _ _ 1 1
      - series: gpuwarden_device_memory_used_bytes{UUID="A",instance="new"}
        values: _ _ 5 5
      - series: gpuwarden_device_busy_seconds_total{UUID="A",instance="new"}
        values: _ _ 0 30
      - series: gpuwarden_board_energy_joules_total{UUID="A",instance="new"}
        values: _ _ 12000 18000
      - series: gpuwarden_owner_info{UUID="A",instance="new",source="slurm",job_id="2"}
        values: _ _ 1 1
    promql_expr_test:
      - expr: round(sum by (owner) (gpuwarden:owner:gpus), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{owner="2"}', value: 1}
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{owner="2"}', value: 0.5}
      - expr: round(sum by (owner) (gpuwarden:owner:memory_used_bytes), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{owner="2"}', value: 5}
      - expr: round(sum by () (gpuwarden:board:power_watts), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{}', value: 100}
      - expr: round(sum by () (gpuwarden:node:allocated_gpus), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{}', value: 1}

  - name: two agents report one board
    interval: 1m
    input_series:
      - series: gpuwarden_device_up{UUID="A",instance="one"}
        values: 1x3
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A",instance="one"}
        values: 0+60x3
      - series: gpuwarden_device_share_ratio{UUID="A",instance="one"}
        values: 1x3
      - series: gpuwarden_device_allocated{UUID="A",instance="one"}
        values: 1x3
      - series: gpuwarden_device_busy_seconds_total{UUID="A",instance="one"}
        values: 0+54x3
      - series: gpuwarden_owner_info{UUID="A",instance="one",source="slurm",job_id="1"}
        values: 1x3
      - series: gpuwarden_device_up{UUID="A",instance="two"}
        values: 1x3
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A",instance="two"}
        values: 0+60x3
      - series: gpuwarden_device_share_ratio{UUID="A",instance="two"}
        values: 1x3
      - series: gpuwarden_device_allocated{UUID="A",instance="two"}
        values: 1x3
      - series: gpuwarden_device_busy_seconds_total{UUID="A",instance="two"}
        values: 900+54x3
      - series: gpuwarden_owner_info{UUID="A",instance="two",source="slurm",job_id="1"}
        values: 1x3
    promql_expr_test:
      - expr: round(sum by (owner) (gpuwarden:owner:gpus), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{owner="1"}', value: 1}
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{owner="1"}', value: 0.9}
      - expr: round(sum by () (gpuwarden:node:allocated_gpus), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{}', value: 1}
