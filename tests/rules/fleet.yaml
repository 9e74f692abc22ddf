# A healthy fleet. The dashboards and the manual's examples are tried on these series too.
rule_files: [../../src/gpuwarden/assets/rules/recording.yaml]
evaluation_interval: 15s
tests:
  - name: jobs and a pod on whole GPUs and slices
    interval: 15s
    input_series:
      - series: gpuwarden_node_healthy{node_name="n1",instance="i1"}
        values: 1x12
      - series: gpuwarden_nvlinks_up{node_name="n1",gpu="0",UUID="A",instance="i1"}
        values: 18x12
      - series: gpuwarden_nvlinks_expected{node_name="n1",gpu="0",UUID="A",instance="i1"}
        values: 18x12
      - series: gpuwarden_device_throttled_seconds_total{node_name="n1",gpu="0",UUID="A",instance="i1",reason="power_brake"}
        values: "0x12"
      # Job 1 idles beside job 2, which spans two nodes.
      - series: gpuwarden_device_up{node_name="n1",gpu="0",UUID="A",instance="i1"}
        values: 1x12
      - series: gpuwarden_device_read_timestamp_seconds{node_name="n1",gpu="0",UUID="A",instance="i1"}
        values: 0+15x12
      - series: gpuwarden_device_healthy{node_name="n1",gpu="0",UUID="A",instance="i1"}
        values: 1x12
      - series: gpuwarden_device_share_ratio{node_name="n1",gpu="0",UUID="A",instance="i1"}
        values: 1x12
      - series: gpuwarden_device_allocated{node_name="n1",gpu="0",UUID="A",instance="i1"}
        values: 1x12
      - series: gpuwarden_device_memory_used_bytes{node_name="n1",gpu="0",UUID="A",instance="i1"}
        values: "0x12"
      - series: gpuwarden_device_busy_seconds_total{node_name="n1",gpu="0",UUID="A",instance="i1"}
        values: 50x12
      - series: gpuwarden_board_energy_joules_total{node_name="n1",gpu="0",UUID="A",instance="i1"}
        values: 0+1500x12
      - series: gpuwarden_owner_info{node_name="n1",gpu="0",UUID="A",instance="i1",source="slurm",job_id="1",user="ann",account="lab",partition="gpu"}
        values: 1x12
      - series: gpuwarden_device_up{node_name="n1",gpu="1",UUID="B",instance="i1"}
        values: 1x12
      - series: gpuwarden_device_read_timestamp_seconds{node_name="n1",gpu="1",UUID="B",instance="i1"}
        values: 0+15x12
      - series: gpuwarden_device_healthy{node_name="n1",gpu="1",UUID="B",instance="i1"}
        values: 1x12
      - series: gpuwarden_device_share_ratio{node_name="n1",gpu="1",UUID="B",instance="i1"}
        values: 1x12
      - series: gpuwarden_device_allocated{node_name="n1",gpu="1",UUID="B",instance="i1"}
        values: 1x12
      - series: gpuwarden_device_memory_used_bytes{node_name="n1",gpu="1",UUID="B",instance="i1"}
        values: 60x12
      - series: gpuwarden_device_busy_seconds_total{node_name="n1",gpu="1",UUID="B",instance="i1"}
        values: 0+13.5x12
      - series: gpuwarden_board_energy_joules_total{node_name="n1",gpu="1",UUID="B",instance="i1"}
        values: 0+9000x12
      - series: gpuwarden_owner_info{node_name="n1",gpu="1",UUID="B",instance="i1",source="slurm",job_id="2",user="ann",account="lab",partition="gpu"}
        values: 1x12
      - series: gpuwarden_device_up{node_name="n2",gpu="0",UUID="E",instance="i2"}
        values: 1x12
      - series: gpuwarden_device_read_timestamp_seconds{node_name="n2",gpu="0",UUID="E",instance="i2"}
        values: 0+15x12
      - series: gpuwarden_device_healthy{node_name="n2",gpu="0",UUID="E",instance="i2"}
        values: 1x12
      - series: gpuwarden_device_share_ratio{node_name="n2",gpu="0",UUID="E",instance="i2"}
        values: 1x12
      - series: gpuwarden_device_allocated{node_name="n2",gpu="0",UUID="E",instance="i2"}
        values: 1x12
      - series: gpuwarden_device_memory_used_bytes{node_name="n2",gpu="0",UUID="E",instance="i2"}
        values: 40x12
      - series: gpuwarden_device_busy_seconds_total{node_name="n2",gpu="0",UUID="E",instance="i2"}
        values: 0+13.5x12
      - series: gpuwarden_board_energy_joules_total{node_name="n2",gpu="0",UUID="E",instance="i2"}
        values: 0+7500x12
      - series: gpuwarden_owner_info{node_name="n2",gpu="0",UUID="E",instance="i2",source="slurm",job_id="2",user="ann",account="lab",partition="gpu"}
        values: 1x12
      # A partitioned board: a pod has two slices, and the third is free.
      - series: gpuwarden_device_up{node_name="n1",gpu="2",UUID="C",instance="i1"}
        values: 1x12
      - series: gpuwarden_device_read_timestamp_seconds{node_name="n1",gpu="2",UUID="C",instance="i1"}
        values: 0+15x12
      - series: gpuwarden_device_healthy{node_name="n1",gpu="2",UUID="C",instance="i1"}
        values: 1x12
      - series: gpuwarden_board_energy_joules_total{node_name="n1",gpu="2",UUID="C",instance="i1"}
        values: 0+6000x12
      - series: gpuwarden_device_up{node_name="n1",gpu="2",UUID="C",GPU_I_ID="1",instance="i1"}
        values: 1x12
      - series: gpuwarden_device_read_timestamp_seconds{node_name="n1",gpu="2",UUID="C",GPU_I_ID="1",instance="i1"}
        values: 0+15x12
      - series: gpuwarden_device_healthy{node_name="n1",gpu="2",UUID="C",GPU_I_ID="1",instance="i1"}
        values: 1x12
      - series: gpuwarden_device_share_ratio{node_name="n1",gpu="2",UUID="C",GPU_I_ID="1",instance="i1"}
        values: 0.5x12
      - series: gpuwarden_device_allocated{node_name="n1",gpu="2",UUID="C",GPU_I_ID="1",instance="i1"}
        values: 1x12
      - series: gpuwarden_device_memory_used_bytes{node_name="n1",gpu="2",UUID="C",GPU_I_ID="1",instance="i1"}
        values: 20x12
      - series: gpuwarden_device_busy_seconds_total{node_name="n1",gpu="2",UUID="C",GPU_I_ID="1",instance="i1"}
        values: 0+15x12
      - series: gpuwarden_device_up{node_name="n1",gpu="2",UUID="C",GPU_I_ID="2",instance="i1"}
        values: 1x12
      - series: gpuwarden_device_read_timestamp_seconds{node_name="n1",gpu="2",UUID="C",GPU_I_ID="2",instance="i1"}
        values: 0+15x12
      - series: gpuwarden_device_healthy{node_name="n1",gpu="2",UUID="C",GPU_I_ID="2",instance="i1"}
        values: 1x12
      - series: gpuwarden_device_share_ratio{node_name="n1",gpu="2",UUID="C",GPU_I_ID="2",instance="i1"}
        values: 0.25x12
      - series: gpuwarden_device_allocated{node_name="n1",gpu="2",UUID="C",GPU_I_ID="2",instance="i1"}
        values: 1x12
      - series: gpuwarden_device_memory_used_bytes{node_name="n1",gpu="2",UUID="C",GPU_I_ID="2",instance="i1"}
        values: 5x12
      - series: gpuwarden_device_busy_seconds_total{node_name="n1",gpu="2",UUID="C",GPU_I_ID="2",instance="i1"}
        values: 0+6x12
      - series: gpuwarden_device_up{node_name="n1",gpu="2",UUID="C",GPU_I_ID="3",instance="i1"}
        values: 1x12
      - series: gpuwarden_device_read_timestamp_seconds{node_name="n1",gpu="2",UUID="C",GPU_I_ID="3",instance="i1"}
        values: 0+15x12
      - series: gpuwarden_device_healthy{node_name="n1",gpu="2",UUID="C",GPU_I_ID="3",instance="i1"}
        values: 1x12
      - series: gpuwarden_device_share_ratio{node_name="n1",gpu="2",UUID="C",GPU_I_ID="3",instance="i1"}
        values: 0.25x12
      - series: gpuwarden_device_allocated{node_name="n1",gpu="2",UUID="C",GPU_I_ID="3",instance="i1"}
        values: "0x12"
      - series: gpuwarden_device_memory_used_bytes{node_name="n1",gpu="2",UUID="C",GPU_I_ID="3",instance="i1"}
        values: "0x12"
      - series: gpuwarden_device_busy_seconds_total{node_name="n1",gpu="2",UUID="C",GPU_I_ID="3",instance="i1"}
        values: "0x12"
      - series: gpuwarden_owner_info{node_name="n1",gpu="2",UUID="C",GPU_I_ID="1",instance="i1",source="kubelet",namespace="ml",pod="web",container="main"}
        values: 1x12
      - series: gpuwarden_owner_info{node_name="n1",gpu="2",UUID="C",GPU_I_ID="2",instance="i1",source="kubelet",namespace="ml",pod="web",container="main"}
        values: 1x12
      # Use without an allocation.
      - series: gpuwarden_device_up{node_name="n1",gpu="3",UUID="D",instance="i1"}
        values: 1x12
      - series: gpuwarden_device_read_timestamp_seconds{node_name="n1",gpu="3",UUID="D",instance="i1"}
        values: 0+15x12
      - series: gpuwarden_device_healthy{node_name="n1",gpu="3",UUID="D",instance="i1"}
        values: 1x12
      - series: gpuwarden_device_share_ratio{node_name="n1",gpu="3",UUID="D",instance="i1"}
        values: 1x12
      - series: gpuwarden_device_allocated{node_name="n1",gpu="3",UUID="D",instance="i1"}
        values: "0x12"
      - series: gpuwarden_device_memory_used_bytes{node_name="n1",gpu="3",UUID="D",instance="i1"}
        values: 1x12
      - series: gpuwarden_device_busy_seconds_total{node_name="n1",gpu="3",UUID="D",instance="i1"}
        values: 0+3x12
      - series: gpuwarden_board_energy_joules_total{node_name="n1",gpu="3",UUID="D",instance="i1"}
        values: 0+1200x12
      - series: gpuwarden_owner_info{node_name="n1",gpu="3",UUID="D",instance="i1",source="process"}
        values: 1x12
      - series: gpuwarden_owner_info{node_name="n1",gpu="3",UUID="D",instance="i1",source="slurm_environ",job_id="9"}
        values: 1x12
      # What only the dashboards and the manual read.
      - series: gpuwarden_device_info{node_name="n1",gpu="0",UUID="A",instance="i1",model="H100"}
        values: 1x12
      - series: gpuwarden_profiling_state{node_name="n1",gpu="0",UUID="A",instance="i1",state="active"}
        values: 1x12
      - series: gpuwarden_source_up{node_name="n1",instance="i1",source="nvml"}
        values: 1x12
      - series: gpuwarden_slurm_contradicted_jobs{node_name="n1",instance="i1"}
        values: "0x12"
      - series: DCGM_FI_DEV_GPU_TEMP{node_name="n1",gpu="1",UUID="B",instance="i1"}
        values: 70x12
      - series: DCGM_FI_DEV_MEMORY_TEMP{node_name="n1",gpu="1",UUID="B",instance="i1"}
        values: 75x12
      - series: DCGM_FI_DEV_SM_CLOCK{node_name="n1",gpu="1",UUID="B",instance="i1"}
        values: 1980x12
      - series: DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL{node_name="n1",gpu="1",UUID="B",instance="i1"}
        values: 2x12
      - series: DCGM_FI_PROF_PCIE_TX_BYTES{node_name="n1",gpu="1",UUID="B",instance="i1"}
        values: 5x12
      - series: DCGM_FI_PROF_PCIE_RX_BYTES{node_name="n1",gpu="1",UUID="B",instance="i1"}
        values: 6x12
      - series: DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{node_name="n1",gpu="1",UUID="B",instance="i1"}
        values: 0.4x12
      - series: DCGM_FI_DEV_GPU_TEMP{node_name="n1",gpu="2",UUID="C",instance="i1"}
        values: 70x12
      - series: DCGM_FI_DEV_MEMORY_TEMP{node_name="n1",gpu="2",UUID="C",instance="i1"}
        values: 75x12
      - series: DCGM_FI_DEV_SM_CLOCK{node_name="n1",gpu="2",UUID="C",instance="i1"}
        values: 1980x12
      - series: DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL{node_name="n1",gpu="2",UUID="C",instance="i1"}
        values: 2x12
      - series: DCGM_FI_PROF_PCIE_TX_BYTES{node_name="n1",gpu="2",UUID="C",instance="i1"}
        values: 5x12
      - series: DCGM_FI_PROF_PCIE_RX_BYTES{node_name="n1",gpu="2",UUID="C",instance="i1"}
        values: 6x12
      - series: DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{node_name="n1",gpu="2",UUID="C",GPU_I_ID="1",instance="i1"}
        values: 0.4x12
      - series: gpuwarden_device_throttled_seconds_total{node_name="n1",gpu="1",UUID="B",instance="i1",reason="power_cap"}
        values: "0x12"
      - series: gpuwarden_device_throttled_seconds_total{node_name="n1",gpu="2",UUID="C",instance="i1",reason="power_cap"}
        values: "0x12"
      - series: slurm_node_job{node_name="n1",job_id="1"}
        values: 1x12
      - series: slurm_node_job{node_name="n1",job_id="2"}
        values: 1x12
      - series: slurm_node_job{node_name="n2",job_id="2"}
        values: 1x12
      - series: slurm_node_job{node_name="n2",job_id="3"}
        values: 1x12
      - series: slurm_job_info{job_id="1",job_name="shell",job_state="RUNNING"}
        values: 1x12
      - series: slurm_job_info{job_id="2",job_name="train",job_state="RUNNING"}
        values: 1x12
      - series: slurm_job_info{job_id="3",job_name="old",job_state="COMPLETED"}
        values: 1x12
    promql_expr_test:
      # Right from the second scrape on.
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 15s
        exp_samples:
          - {labels: '{owner="1"}', value: 0}
          - {labels: '{owner="2"}', value: 0.9}
          - {labels: '{owner="ml/web"}', value: 0.8}
      - expr: round(sum by (owner) (gpuwarden:owner:activity_ratio), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{owner="1"}', value: 0}
          - {labels: '{owner="2"}', value: 0.9}
          - {labels: '{owner="ml/web"}', value: 0.8}
      - expr: round(sum by (source, owner, user) (gpuwarden:owner:gpus), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{source="slurm",owner="1",user="ann"}', value: 1}
          - {labels: '{source="slurm",owner="2",user="ann"}', value: 2}
          - {labels: '{source="kubelet",owner="ml/web"}', value: 0.75}
      - expr: round(sum by (owner) (gpuwarden:owner:memory_used_bytes), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{owner="1"}', value: 0}
          - {labels: '{owner="2"}', value: 100}
          - {labels: '{owner="ml/web"}', value: 25}
      - expr: round(sum by (owner) (gpuwarden:owner:estimated_power_watts), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{owner="1"}', value: 100}
          - {labels: '{owner="2"}', value: 1100}
          - {labels: '{owner="ml/web"}', value: 300}
      - expr: round(sum by (UUID) (gpuwarden:board:activity_ratio), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{UUID="A"}', value: 0}
          - {labels: '{UUID="B"}', value: 0.9}
          - {labels: '{UUID="C"}', value: 0.6}
          - {labels: '{UUID="D"}', value: 0.2}
          - {labels: '{UUID="E"}', value: 0.9}
      - expr: round(sum by (UUID) (gpuwarden:board:power_watts), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{UUID="A"}', value: 100}
          - {labels: '{UUID="B"}', value: 600}
          - {labels: '{UUID="C"}', value: 400}
          - {labels: '{UUID="D"}', value: 80}
          - {labels: '{UUID="E"}', value: 500}
      # Slices add up to their board, which is not counted beside them.
      - expr: round(sum by (UUID) (gpuwarden:device:estimated_power_watts), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{UUID="A"}', value: 100}
          - {labels: '{UUID="B"}', value: 600}
          - {labels: '{UUID="C"}', value: 400}
          - {labels: '{UUID="D"}', value: 80}
          - {labels: '{UUID="E"}', value: 500}
      - expr: round(sum by (node_name) (gpuwarden:node:allocated_gpus), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{node_name="n1"}', value: 2.75}
          - {labels: '{node_name="n2"}', value: 1}
      - expr: round(sum by (node_name) (gpuwarden:node:idle_gpus), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{node_name="n1"}', value: 1}
          - {labels: '{node_name="n2"}', value: 0}
      - expr: round(sum by (node_name) (gpuwarden:node:free_gpus), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{node_name="n1"}', value: 1.25}
          - {labels: '{node_name="n2"}', value: 0}
      - expr: round(sum by (node_name) (gpuwarden:node:unmeasured_gpus), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{node_name="n1"}', value: 0}
          - {labels: '{node_name="n2"}', value: 0}
      - expr: round(sum by (node_name) (gpuwarden:node:unknown_gpus), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{node_name="n1"}', value: 0}
          - {labels: '{node_name="n2"}', value: 0}
      - expr: round(sum by (node_name) (gpuwarden:node:busy_gpus), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{node_name="n1"}', value: 1.5}
          - {labels: '{node_name="n2"}', value: 0.9}
      - expr: round(sum by (owner, namespace, pod) (gpuwarden:owner:idle_ratio), 0.001)
        eval_time: 3m
        exp_samples:
          - {labels: '{owner="1"}', value: 1}
          - {labels: '{owner="2"}', value: 0.1}
          - {labels: '{owner="ml/web",namespace="ml",pod="web"}', value: 0.2}
