# Scrapes that come more often than the agent's cycles.
rule_files: [../../src/gpuwarden/assets/rules/recording.yaml]
evaluation_interval: 1s
tests:
  - name: the counter moves at every fifth scrape
    interval: 1s
    input_series:
      - series: gpuwarden_device_up{UUID="A"}
        values: 1x19
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A"}
        values: 0x4 5x4 10x4 15x4
      - series: gpuwarden_device_share_ratio{UUID="A"}
        values: 1x19
      - series: gpuwarden_device_allocated{UUID="A"}
        values: 1x19
      - series: gpuwarden_device_busy_seconds_total{UUID="A"}
        values: 0x4 4.5x4 9x4 13.5x4
      - series: gpuwarden_owner_info{UUID="A",source="slurm",job_id="1"}
        values: _ _ 1x17
    promql_expr_test:
      # The reading at 0 s is from before the job.
      - expr: gpuwarden:owner:activity_ratio
        eval_time: 9s
        exp_samples: []
      - expr: gpuwarden:device:idle
        eval_time: 9s
        exp_samples: []
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 10s
        exp_samples:
          - {labels: '{owner="1"}', value: 0.9}
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 14s
        exp_samples:
          - {labels: '{owner="1"}', value: 0.9}
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 18s
        exp_samples:
          - {labels: '{owner="1"}', value: 0.9}
