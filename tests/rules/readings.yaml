# Readings that are slower than the scrapes, or that measure nothing.
rule_files: [../../src/gpuwarden/assets/rules/recording.yaml]
evaluation_interval: 10s
tests:
  - name: an interval of 30 s, with a change of owner between two readings
    interval: 10s
    input_series:
      - series: gpuwarden_device_up{UUID="A"}
        values: 1x12
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A"}
        values: 0x2 30x2 60x2 90x2 120
      - series: gpuwarden_device_share_ratio{UUID="A"}
        values: 1x12
      - series: gpuwarden_device_allocated{UUID="A"}
        values: 1x12
      - series: gpuwarden_device_memory_used_bytes{UUID="A"}
        values: 70x5 1x6
      - series: gpuwarden_device_busy_seconds_total{UUID="A"}
        values: 0x2 27x2 36x6
      - series: gpuwarden_board_energy_joules_total{UUID="A"}
        values: 0x2 18000x2 26000x2 29000x2 32000
      - series: gpuwarden_owner_info{UUID="A",source="slurm",job_id="1"}
        values: 1x3 stale
      - series: gpuwarden_owner_info{UUID="A",source="slurm",job_id="2"}
        values: _x4 1x8
    promql_expr_test:
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 20s
        exp_samples: []
      - expr: round(sum by (owner) (gpuwarden:owner:estimated_power_watts), 0.001)
        eval_time: 20s
        exp_samples: []
      - expr: gpuwarden:device:idle
        eval_time: 20s
        exp_samples: []
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 30s
        exp_samples:
          - {labels: '{owner="1"}', value: 0.9}
      - expr: round(sum by (owner) (gpuwarden:owner:estimated_power_watts), 0.001)
        eval_time: 30s
        exp_samples:
          - {labels: '{owner="1"}', value: 600}
      # Job 2 is there, but the reading is still job 1's.
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 50s
        exp_samples: []
      - expr: round(sum by (owner) (gpuwarden:owner:memory_used_bytes), 0.001)
        eval_time: 50s
        exp_samples: []
      - expr: round(sum(gpuwarden:board:power_watts), 0.001)
        eval_time: 50s
        exp_samples:
          - {labels: '{}', value: 600}
      # One reading of its own.
      - expr: round(sum by (owner) (gpuwarden:owner:memory_used_bytes), 0.001)
        eval_time: 60s
        exp_samples:
          - {labels: '{owner="2"}', value: 1}
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 80s
        exp_samples: []
      - expr: round(sum by (owner) (gpuwarden:owner:estimated_power_watts), 0.001)
        eval_time: 80s
        exp_samples: []
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 90s
        exp_samples:
          - {labels: '{owner="2"}', value: 0}
      - expr: round(sum by (owner) (gpuwarden:owner:estimated_power_watts), 0.001)
        eval_time: 110s
        exp_samples:
          - {labels: '{owner="2"}', value: 100}
      - expr: round(sum by (owner) (gpuwarden:owner:estimated_power_watts), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{owner="2"}', value: 100}

  - name: a reading that is new but old when its owner first appears
    interval: 10s
    input_series:
      - series: gpuwarden_device_up{UUID="A"}
        values: _ 1x5
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A"}
        values: _ 0 0 30x2 60
      - series: gpuwarden_device_share_ratio{UUID="A"}
        values: _ 1x5
      - series: gpuwarden_device_busy_seconds_total{UUID="A"}
        values: _ 0 0 9x3
      - series: gpuwarden_owner_info{UUID="A",source="slurm",job_id="1"}
        values: _ 1x5
    promql_expr_test:
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 50s
        exp_samples: []
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 60s
        exp_samples:
          - {labels: '{owner="1"}', value: 0}

  - name: an agent whose clock is far off
    interval: 10s
    input_series:
      - series: gpuwarden_device_up{UUID="A"}
        values: 1x2
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A"}
        values: 5000+10x2
      - series: gpuwarden_device_share_ratio{UUID="A"}
        values: 1x2
      - series: gpuwarden_device_busy_seconds_total{UUID="A"}
        values: 0+9x2
      - series: gpuwarden_owner_info{UUID="A",source="slurm",job_id="1"}
        values: 1x2
    promql_expr_test:
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 20s
        exp_samples:
          - {labels: '{owner="1"}', value: 0.9}

  - name: a counter that stands still while profiling warms up
    interval: 10s
    input_series:
      - series: gpuwarden_device_up{UUID="A"}
        values: 1x4
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A"}
        values: 0+10x4
      - series: gpuwarden_device_share_ratio{UUID="A"}
        values: 1x4
      - series: gpuwarden_device_allocated{UUID="A"}
        values: 1x4
      - series: gpuwarden_device_busy_seconds_total{UUID="A"}
        values: 0 9 9 18 27
      - series: gpuwarden_board_energy_joules_total{UUID="A"}
        values: 0+6000x4
      - series: gpuwarden_profiling_state{UUID="A",state="warming"}
        values: _ _ 1 stale
      - series: gpuwarden_owner_info{UUID="A",source="slurm",job_id="1"}
        values: 1x4
    promql_expr_test:
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 20s
        exp_samples: []
      - expr: round(sum(gpuwarden:device:activity_ratio), 0.001)
        eval_time: 20s
        exp_samples: []
      - expr: round(sum(gpuwarden:node:idle_gpus), 0.001)
        eval_time: 20s
        exp_samples: []
      - expr: round(sum by (owner) (gpuwarden:owner:estimated_power_watts), 0.001)
        eval_time: 20s
        exp_samples:
          - {labels: '{owner="1"}', value: 600}
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 30s
        exp_samples:
          - {labels: '{owner="1"}', value: 0.9}
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 40s
        exp_samples:
          - {labels: '{owner="1"}', value: 0.9}

  - name: warming that only a scrape between two evaluations shows
    interval: 5s
    input_series:
      - series: gpuwarden_device_up{UUID="A"}
        values: 1x6
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A"}
        values: 0+5x6
      - series: gpuwarden_device_share_ratio{UUID="A"}
        values: 1x6
      - series: gpuwarden_device_busy_seconds_total{UUID="A"}
        values: 0 4.5 9 9 13.5 18 22.5
      - series: gpuwarden_profiling_state{UUID="A",state="warming"}
        values: _ _ _ 1 stale
      - series: gpuwarden_owner_info{UUID="A",source="slurm",job_id="1"}
        values: 1x6
    promql_expr_test:
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 20s
        exp_samples: []
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 30s
        exp_samples:
          - {labels: '{owner="1"}', value: 0.9}
