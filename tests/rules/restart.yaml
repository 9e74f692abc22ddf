# Series that end while Prometheus is down get no staleness marker. Here they end after 0m.
rule_files: [../../src/gpuwarden/assets/rules/recording.yaml]
evaluation_interval: 1m
tests:
  - name: jobs that ended meanwhile get no new samples, and their successor has its figures
    interval: 1m
    input_series:
      - series: gpuwarden:holding:info{UUID="A",source="slurm",job_id="1",owner="1"}
        values: "1"
      - series: gpuwarden:holding:gpus{UUID="A",source="slurm",job_id="1",owner="1"}
        values: "1"
      - series: gpuwarden:holding:activity_ratio{UUID="A",source="slurm",job_id="1",owner="1"}
        values: "0"
      - series: gpuwarden:holding:estimated_power_watts{UUID="A",source="slurm",job_id="1",owner="1"}
        values: "70"
      - series: gpuwarden:internal:holders{UUID="A",source="slurm"}
        values: "1"
      - series: gpuwarden:holding:info{UUID="B",source="slurm",job_id="2",owner="2"}
        values: "1"
      - series: gpuwarden:holding:gpus{UUID="B",source="slurm",job_id="2",owner="2"}
        values: "1"
      - series: gpuwarden:holding:activity_ratio{UUID="B",source="slurm",job_id="2",owner="2"}
        values: "0"
      - series: gpuwarden:holding:estimated_power_watts{UUID="B",source="slurm",job_id="2",owner="2"}
        values: "70"
      - series: gpuwarden:internal:holders{UUID="B",source="slurm"}
        values: "1"
      - series: gpuwarden_device_up{UUID="A"}
        values: _ 1x3
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A"}
        values: _ 60+60x3
      - series: gpuwarden_device_share_ratio{UUID="A"}
        values: _ 1x3
      - series: gpuwarden_device_allocated{UUID="A"}
        values: _ 1x3
      - series: gpuwarden_device_memory_used_bytes{UUID="A"}
        values: _ 5x3
      - series: gpuwarden_device_busy_seconds_total{UUID="A"}
        values: _ 0+54x3
      - series: gpuwarden_board_energy_joules_total{UUID="A"}
        values: _ 0+6000x3
      - series: gpuwarden_owner_info{UUID="A",source="slurm",job_id="3"}
        values: _ 1x3
      - series: gpuwarden_device_up{UUID="B"}
        values: _ 1x3
      - series: gpuwarden_device_read_timestamp_seconds{UUID="B"}
        values: _ 60+60x3
      - series: gpuwarden_device_share_ratio{UUID="B"}
        values: _ 1x3
      - series: gpuwarden_device_allocated{UUID="B"}
        values: _ 0x3
      - series: gpuwarden_device_busy_seconds_total{UUID="B"}
        values: _ 0+30x3
    promql_expr_test:
      - expr: round(sum by (owner) (gpuwarden:owner:gpus), 0.001)
        eval_time: 1m
        exp_samples:
          - {labels: '{owner="3"}', value: 1}
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 1m
        exp_samples: []
      - expr: round(sum by (owner) (gpuwarden:owner:estimated_power_watts), 0.001)
        eval_time: 1m
        exp_samples: []
      - expr: round(sum by (owner) (gpuwarden:owner:gpus), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{owner="3"}', value: 1}
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{owner="3"}', value: 0.9}
      - expr: round(sum by (owner) (gpuwarden:owner:memory_used_bytes), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{owner="3"}', value: 5}
      - expr: round(sum by (owner) (gpuwarden:owner:estimated_power_watts), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{owner="3"}', value: 100}
      - expr: count(timestamp(gpuwarden:holding:gpus{owner!="3"}) > 0)
        eval_time: 3m
        exp_samples: []

  - name: a counter, an allocation and a verdict that ended meanwhile are not used
    interval: 1m
    input_series:
      - series: gpuwarden_device_up{UUID="A"}
        values: 1x2
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A"}
        values: 0+60x2
      - series: gpuwarden_device_share_ratio{UUID="A"}
        values: 1x2
      - series: gpuwarden_device_allocated{UUID="A"}
        values: "1"
      - series: gpuwarden_device_memory_used_bytes{UUID="A"}
        values: "5"
      - series: gpuwarden_device_busy_seconds_total{UUID="A"}
        values: "50"
      - series: gpuwarden_board_energy_joules_total{UUID="A"}
        values: "900"
      - series: gpuwarden_owner_info{UUID="A",source="slurm",job_id="1"}
        values: 1x2
      - series: gpuwarden_device_up{UUID="B"}
        values: 1x2
      - series: gpuwarden_device_share_ratio{UUID="B"}
        values: 1x2
      - series: gpuwarden_device_allocated{UUID="B"}
        values: "0x2"
      - series: gpuwarden_device_healthy{UUID="B"}
        values: "0"
    promql_expr_test:
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 2m
        exp_samples: []
      - expr: round(sum by (owner) (gpuwarden:owner:estimated_power_watts), 0.001)
        eval_time: 2m
        exp_samples: []
      - expr: round(sum by (owner) (gpuwarden:owner:memory_used_bytes), 0.001)
        eval_time: 2m
        exp_samples: []
      - expr: round(sum(gpuwarden:node:unknown_gpus), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{}', value: 1}
      - expr: round(sum(gpuwarden:node:free_gpus), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{}', value: 1}

  - name: a slice that was destroyed meanwhile takes its job along
    interval: 1m
    input_series:
      - series: gpuwarden_device_up{UUID="A"}
        values: 1x1
      - series: gpuwarden_device_up{UUID="A",GPU_I_ID="1"}
        values: "1"
      - series: gpuwarden_device_share_ratio{UUID="A",GPU_I_ID="1"}
        values: "0.5"
      - series: gpuwarden_owner_info{UUID="A",GPU_I_ID="1",source="slurm",job_id="1"}
        values: "1"
    promql_expr_test:
      - expr: round(sum by (owner) (gpuwarden:owner:gpus), 0.001)
        eval_time: 0m
        exp_samples:
          - {labels: '{owner="1"}', value: 0.5}
      - expr: round(sum by (owner) (gpuwarden:owner:gpus), 0.001)
        eval_time: 1m
        exp_samples: []

  - name: a node that is no longer scraped is soon dropped
    interval: 1m
    input_series:
      - series: gpuwarden_device_up{UUID="A"}
        values: "1"
      - series: gpuwarden_device_share_ratio{UUID="A"}
        values: "1"
      - series: gpuwarden_owner_info{UUID="A",source="slurm",job_id="1"}
        values: "1"
    promql_expr_test:
      - expr: round(sum by (owner) (gpuwarden:owner:gpus), 0.001)
        eval_time: 3m
        exp_samples: []
