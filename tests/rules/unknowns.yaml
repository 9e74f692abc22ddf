# What is not known is neither idle nor free.
rule_files: [../../src/gpuwarden/assets/rules/recording.yaml]
evaluation_interval: 1m
tests:
  - name: a slice that cannot be measured
    interval: 1m
    input_series:
      - series: gpuwarden_device_up{UUID="A"}
        values: 1x2
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A"}
        values: 0+60x2
      - series: gpuwarden_board_energy_joules_total{UUID="A"}
        values: 0+6000x2
      - series: gpuwarden_device_up{UUID="A",GPU_I_ID="1"}
        values: 1x2
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A",GPU_I_ID="1"}
        values: 0+60x2
      - series: gpuwarden_device_share_ratio{UUID="A",GPU_I_ID="1"}
        values: 0.5x2
      - series: gpuwarden_device_allocated{UUID="A",GPU_I_ID="1"}
        values: 1x2
      - series: gpuwarden_device_memory_used_bytes{UUID="A",GPU_I_ID="1"}
        values: 1x2
      - series: gpuwarden_device_busy_seconds_total{UUID="A",GPU_I_ID="1"}
        values: "0x2"
      - series: gpuwarden_device_up{UUID="A",GPU_I_ID="2"}
        values: 1x2
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A",GPU_I_ID="2"}
        values: 0+60x2
      - series: gpuwarden_device_share_ratio{UUID="A",GPU_I_ID="2"}
        values: 0.25x2
      - series: gpuwarden_device_allocated{UUID="A",GPU_I_ID="2"}
        values: 1x2
      - series: gpuwarden_device_memory_used_bytes{UUID="A",GPU_I_ID="2"}
        values: 2x2
      - series: gpuwarden_owner_info{UUID="A",GPU_I_ID="1",source="slurm",job_id="1"}
        values: 1x2
      - series: gpuwarden_owner_info{UUID="A",GPU_I_ID="2",source="slurm",job_id="1"}
        values: 1x2
    promql_expr_test:
      - expr: gpuwarden:owner:activity_ratio
        eval_time: 2m
        exp_samples: []
      - expr: gpuwarden:board:activity_ratio
        eval_time: 2m
        exp_samples: []
      - expr: round(sum by (owner) (gpuwarden:owner:estimated_power_watts), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{owner="1"}', value: 75}
      - expr: round(sum by () (gpuwarden:node:idle_gpus), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{}', value: 0.5}
      - expr: round(sum by () (gpuwarden:node:unmeasured_gpus), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{}', value: 0.25}

  - name: GPUs that are down, and one whose allocation is unknown
    interval: 1m
    input_series:
      - series: gpuwarden_device_up{UUID="A"}
        values: 1x2
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A"}
        values: 0+60x2
      - series: gpuwarden_device_share_ratio{UUID="A"}
        values: 1x2
      - series: gpuwarden_device_allocated{UUID="A"}
        values: 1x2
      - series: gpuwarden_device_memory_used_bytes{UUID="A"}
        values: 80x2
      - series: gpuwarden_device_busy_seconds_total{UUID="A"}
        values: 0+54x2
      - series: gpuwarden_board_energy_joules_total{UUID="A"}
        values: 0+24000x2
      - series: gpuwarden_owner_info{UUID="A",source="slurm",job_id="1"}
        values: 1x2
      - series: gpuwarden_device_up{UUID="B"}
        values: "0x2"
      - series: gpuwarden_device_share_ratio{UUID="B"}
        values: 1x2
      - series: gpuwarden_device_allocated{UUID="B"}
        values: 1x2
      - series: gpuwarden_owner_info{UUID="B",source="slurm",job_id="1"}
        values: 1x2
      - series: gpuwarden_device_up{UUID="C"}
        values: "0x2"
      - series: gpuwarden_device_share_ratio{UUID="C"}
        values: 1x2
      - series: gpuwarden_device_allocated{UUID="C"}
        values: "0x2"
      - series: gpuwarden_device_up{UUID="D"}
        values: 1x2
      - series: gpuwarden_device_read_timestamp_seconds{UUID="D"}
        values: 0+60x2
      - series: gpuwarden_device_share_ratio{UUID="D"}
        values: 1x2
      - series: gpuwarden_device_busy_seconds_total{UUID="D"}
        values: "0x2"
    promql_expr_test:
      - expr: round(sum by (owner) (gpuwarden:owner:gpus), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{owner="1"}', value: 2}
      - expr: gpuwarden:owner:activity_ratio
        eval_time: 2m
        exp_samples: []
      - expr: gpuwarden:owner:memory_used_bytes
        eval_time: 2m
        exp_samples: []
      - expr: gpuwarden:owner:estimated_power_watts
        eval_time: 2m
        exp_samples: []
      - expr: round(sum by () (gpuwarden:node:free_gpus), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{}', value: 0}
      - expr: round(sum by () (gpuwarden:node:unknown_gpus), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{}', value: 1}

  - name: a node without a scheduler
    interval: 1m
    input_series:
      - series: gpuwarden_device_up{UUID="A"}
        values: 1x2
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A"}
        values: 0+60x2
      - series: gpuwarden_device_share_ratio{UUID="A"}
        values: 1x2
      - series: gpuwarden_device_busy_seconds_total{UUID="A"}
        values: "0x2"
    promql_expr_test:
      - expr: gpuwarden:node:allocated_gpus
        eval_time: 2m
        exp_samples: []
      - expr: gpuwarden:node:idle_gpus
        eval_time: 2m
        exp_samples: []
      - expr: gpuwarden:node:free_gpus
        eval_time: 2m
        exp_samples: []

  - name: without honor_labels, the agent's pod is not taken for the owner
    interval: 1m
    input_series:
      - series: gpuwarden_device_up{UUID="A",pod="agent"}
        values: 1x2
      - series: gpuwarden_device_share_ratio{UUID="A",pod="agent"}
        values: 1x2
      - series: gpuwarden_owner_info{UUID="A",pod="agent",source="kubelet",namespace="ml",exported_pod="web"}
        values: 1x2
    promql_expr_test:
      - expr: gpuwarden:owner:gpus
        eval_time: 2m
        exp_samples:
          - {labels: 'gpuwarden:owner:gpus{source="kubelet",namespace="ml",pod="web",owner="ml/web"}', value: 1}

  - name: an unhealthy GPU or slice is not free, and one without a verdict is
    interval: 1m
    input_series:
      - series: gpuwarden_device_up{UUID="B"}
        values: "1"
      - series: gpuwarden_device_share_ratio{UUID="B"}
        values: "1"
      - series: gpuwarden_device_allocated{UUID="B"}
        values: "0"
      - series: gpuwarden_device_healthy{UUID="B"}
        values: "0"
      - series: gpuwarden_device_up{UUID="C"}
        values: "1"
      - series: gpuwarden_device_share_ratio{UUID="C"}
        values: "1"
      - series: gpuwarden_device_allocated{UUID="C"}
        values: "0"
      - series: gpuwarden_device_up{UUID="A",GPU_I_ID="1"}
        values: "1"
      - series: gpuwarden_device_share_ratio{UUID="A",GPU_I_ID="1"}
        values: "0.5"
      - series: gpuwarden_device_allocated{UUID="A",GPU_I_ID="1"}
        values: "0"
      - series: gpuwarden_device_healthy{UUID="A",GPU_I_ID="1"}
        values: "0"
      - series: gpuwarden_device_up{UUID="A",GPU_I_ID="2"}
        values: "1"
      - series: gpuwarden_device_share_ratio{UUID="A",GPU_I_ID="2"}
        values: "0.25"
      - series: gpuwarden_device_allocated{UUID="A",GPU_I_ID="2"}
        values: "0"
      - series: gpuwarden_device_healthy{UUID="A",GPU_I_ID="2"}
        values: "1"
    promql_expr_test:
      - expr: round(sum(gpuwarden:node:free_gpus), 0.001)
        eval_time: 0m
        exp_samples:
          - {labels: '{}', value: 1.25}
