# Several owners on one device.
rule_files: [../../src/gpuwarden/assets/rules/recording.yaml]
evaluation_interval: 1m
tests:
  - name: sharers have their own figures or none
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
      - series: gpuwarden_owner_info{UUID="A",source="kubelet",namespace="ml",pod="p",container="main"}
        values: 1x2
      - series: gpuwarden_owner_share_ratio{UUID="A",source="kubelet",namespace="ml",pod="p",container="main"}
        values: 0.25x2
      - series: gpuwarden_owner_memory_bytes{UUID="A",source="kubelet",namespace="ml",pod="p",container="main"}
        values: 10x2
      - series: gpuwarden_owner_utilization_ratio{UUID="A",source="kubelet",namespace="ml",pod="p",container="main"}
        values: 0.1x2
      - series: gpuwarden_owner_info{UUID="A",source="kubelet",namespace="ml",pod="p",container="side"}
        values: 1x2
      - series: gpuwarden_owner_share_ratio{UUID="A",source="kubelet",namespace="ml",pod="p",container="side"}
        values: 0.25x2
      - series: gpuwarden_owner_memory_bytes{UUID="A",source="kubelet",namespace="ml",pod="p",container="side"}
        values: 20x2
      - series: gpuwarden_owner_utilization_ratio{UUID="A",source="kubelet",namespace="ml",pod="p",container="side"}
        values: 0.2x2
      - series: gpuwarden_owner_info{UUID="A",source="kubelet",namespace="ml",pod="q",container="main"}
        values: 1x2
      - series: gpuwarden_owner_share_ratio{UUID="A",source="kubelet",namespace="ml",pod="q",container="main"}
        values: 0.25x2
      - series: gpuwarden_owner_memory_bytes{UUID="A",source="kubelet",namespace="ml",pod="q",container="main"}
        values: 5x2
      - series: gpuwarden_owner_utilization_ratio{UUID="A",source="kubelet",namespace="ml",pod="q",container="main"}
        values: 0.6x2
      - series: gpuwarden_owner_info{UUID="A",source="kubelet",namespace="ml",pod="q",container="side"}
        values: 1x2
      - series: gpuwarden_owner_share_ratio{UUID="A",source="kubelet",namespace="ml",pod="q",container="side"}
        values: 0.125x2
      - series: gpuwarden_owner_memory_bytes{UUID="A",source="kubelet",namespace="ml",pod="q",container="side"}
        values: 1x2
      - series: gpuwarden_owner_info{UUID="A",source="kubelet",namespace="ml",pod="r",container="main"}
        values: 1x2
      - series: gpuwarden_owner_share_ratio{UUID="A",source="kubelet",namespace="ml",pod="r",container="main"}
        values: 0.125x2
      # Its other device does not make up for what is unknown of the first.
      - series: gpuwarden_device_up{UUID="B"}
        values: 1x2
      - series: gpuwarden_device_read_timestamp_seconds{UUID="B"}
        values: 0+60x2
      - series: gpuwarden_device_share_ratio{UUID="B"}
        values: 1x2
      - series: gpuwarden_device_allocated{UUID="B"}
        values: 1x2
      - series: gpuwarden_device_memory_used_bytes{UUID="B"}
        values: 80x2
      - series: gpuwarden_device_busy_seconds_total{UUID="B"}
        values: 0+54x2
      - series: gpuwarden_board_energy_joules_total{UUID="B"}
        values: 0+24000x2
      - series: gpuwarden_owner_info{UUID="B",source="kubelet",namespace="ml",pod="r",container="main"}
        values: 1x2
    promql_expr_test:
      - expr: round(sum by (pod) (gpuwarden:owner:gpus), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{pod="p"}', value: 0.5}
          - {labels: '{pod="q"}', value: 0.375}
          - {labels: '{pod="r"}', value: 1.125}
      - expr: round(sum by (pod) (gpuwarden:owner:estimated_power_watts), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{pod="p"}', value: 200}
          - {labels: '{pod="q"}', value: 150}
          - {labels: '{pod="r"}', value: 450}
      - expr: round(sum by (pod) (gpuwarden:owner:memory_used_bytes), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{pod="p"}', value: 30}
          - {labels: '{pod="q"}', value: 6}
      - expr: round(sum by (pod) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{pod="p"}', value: 0.3}
      - expr: round(sum by () (gpuwarden:node:allocated_gpus), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{}', value: 2}

  - name: one pod's containers are one owner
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
      - series: gpuwarden_owner_info{UUID="A",source="kubelet",namespace="ml",pod="p",container="main"}
        values: 1x2
      - series: gpuwarden_owner_share_ratio{UUID="A",source="kubelet",namespace="ml",pod="p",container="main"}
        values: 0.5x2
      - series: gpuwarden_owner_info{UUID="A",source="kubelet",namespace="ml",pod="p",container="side"}
        values: 1x2
      - series: gpuwarden_owner_share_ratio{UUID="A",source="kubelet",namespace="ml",pod="p",container="side"}
        values: 0.5x2
    promql_expr_test:
      - expr: round(sum by (pod) (gpuwarden:owner:gpus), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{pod="p"}', value: 1}
      - expr: round(sum by (pod) (gpuwarden:owner:memory_used_bytes), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{pod="p"}', value: 80}
      - expr: round(sum by (pod) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{pod="p"}', value: 0.9}

  - name: the sharer that stays does not get the work of the one that left
    interval: 1m
    input_series:
      - series: gpuwarden_device_up{UUID="A"}
        values: 1x3
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A"}
        values: 0+60x3
      - series: gpuwarden_device_share_ratio{UUID="A"}
        values: 1x3
      - series: gpuwarden_device_busy_seconds_total{UUID="A"}
        values: 0 54 80 80
      - series: gpuwarden_owner_info{UUID="A",source="slurm",job_id="1"}
        values: 1x3
      - series: gpuwarden_owner_info{UUID="A",source="slurm",job_id="2"}
        values: 1 1 stale
    promql_expr_test:
      - expr: gpuwarden:owner:activity_ratio
        eval_time: 2m
        exp_samples: []
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{owner="1"}', value: 0}

  - name: jobs inside a pod, with the agent's own pod as a target label
    interval: 1m
    input_series:
      - series: gpuwarden_device_up{UUID="A",pod="agent"}
        values: 1x2
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A",pod="agent"}
        values: 0+60x2
      - series: gpuwarden_device_share_ratio{UUID="A",pod="agent"}
        values: 1x2
      - series: gpuwarden_device_allocated{UUID="A",pod="agent"}
        values: 1x2
      - series: gpuwarden_device_memory_used_bytes{UUID="A",pod="agent"}
        values: 80x2
      - series: gpuwarden_device_busy_seconds_total{UUID="A",pod="agent"}
        values: 0+54x2
      - series: gpuwarden_board_energy_joules_total{UUID="A",pod="agent"}
        values: 0+24000x2
      - series: gpuwarden_owner_info{UUID="A",source="kubelet",namespace="ml",pod="worker",container="main"}
        values: 1x2
      - series: gpuwarden_owner_info{UUID="A",pod="agent",source="slurm",job_id="1"}
        values: 1x2
      - series: gpuwarden_owner_share_ratio{UUID="A",pod="agent",source="slurm",job_id="1"}
        values: 0.75x2
      - series: gpuwarden_owner_memory_bytes{UUID="A",pod="agent",source="slurm",job_id="1"}
        values: 30x2
      - series: gpuwarden_owner_info{UUID="A",pod="agent",source="slurm",job_id="2"}
        values: 1x2
      - series: gpuwarden_owner_share_ratio{UUID="A",pod="agent",source="slurm",job_id="2"}
        values: 0.25x2
      - series: gpuwarden_owner_memory_bytes{UUID="A",pod="agent",source="slurm",job_id="2"}
        values: 10x2
    promql_expr_test:
      - expr: round(sum by (source, owner, pod) (gpuwarden:owner:gpus), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{source="kubelet",owner="ml/worker",pod="worker"}', value: 1}
          - {labels: '{source="slurm",owner="1"}', value: 0.75}
          - {labels: '{source="slurm",owner="2"}', value: 0.25}
      - expr: round(sum by (owner) (gpuwarden:owner:memory_used_bytes), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{owner="ml/worker"}', value: 80}
          - {labels: '{owner="1"}', value: 30}
          - {labels: '{owner="2"}', value: 10}
      - expr: round(sum by () (gpuwarden:node:allocated_gpus), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{}', value: 1}

  - name: the same id in two clusters is two jobs
    interval: 1m
    input_series:
      - series: gpuwarden_device_up{UUID="A",cluster="x"}
        values: 1x2
      - series: gpuwarden_device_share_ratio{UUID="A",cluster="x"}
        values: 1x2
      - series: gpuwarden_owner_info{UUID="A",cluster="x",source="job_files",job_id="1"}
        values: 1x2
      - series: gpuwarden_device_up{UUID="B",cluster="y"}
        values: 1x2
      - series: gpuwarden_device_share_ratio{UUID="B",cluster="y"}
        values: 1x2
      - series: gpuwarden_owner_info{UUID="B",cluster="y",source="job_files",job_id="1"}
        values: 1x2
    promql_expr_test:
      - expr: round(sum by (cluster, job_id) (gpuwarden:owner:gpus), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{cluster="x",job_id="1"}', value: 1}
          - {labels: '{cluster="y",job_id="1"}', value: 1}

  - name: a sharer keeps its power estimate when another comes
    interval: 1m
    input_series:
      - series: gpuwarden_device_up{UUID="A"}
        values: 1x3
      - series: gpuwarden_device_read_timestamp_seconds{UUID="A"}
        values: 0+60x3
      - series: gpuwarden_device_share_ratio{UUID="A"}
        values: 1x3
      - series: gpuwarden_board_energy_joules_total{UUID="A"}
        values: 0+24000x3
      - series: gpuwarden_owner_info{UUID="A",source="slurm",job_id="1"}
        values: 1x3
      - series: gpuwarden_owner_share_ratio{UUID="A",source="slurm",job_id="1"}
        values: _ _ 0.5 0.5
      - series: gpuwarden_owner_info{UUID="A",source="slurm",job_id="2"}
        values: _ _ 1 1
      - series: gpuwarden_owner_share_ratio{UUID="A",source="slurm",job_id="2"}
        values: _ _ 0.5 0.5
    promql_expr_test:
      - expr: round(sum by (owner) (gpuwarden:owner:estimated_power_watts), 0.001)
        eval_time: 2m
        exp_samples:
          - {labels: '{owner="1"}', value: 200}
      - expr: round(sum by (owner) (gpuwarden:owner:estimated_power_watts), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{owner="1"}', value: 200}
          - {labels: '{owner="2"}', value: 200}
