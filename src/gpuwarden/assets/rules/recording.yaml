# gpuwarden's recording rules. docs/prometheus.md says what each means and when it is absent.
#
# Keep them in one group and in this order: each reads what those above it have just recorded,
# and `offset 1ms` on a recorded series is its value at the previous evaluation.
# The gpuwarden:internal:* series are working values and may change between releases.
groups:
  - name: gpuwarden
    rules:
      # Devices and their holders

      # One series per device, from the newest scrape of its board, since a replaced agent's
      # series may linger beside its successor's. The value is the time of that scrape.
      - record: gpuwarden:internal:device
        expr: |
          topk by (UUID, GPU_I_ID) (1,
            timestamp(gpuwarden_device_up)
            and on (UUID, job, instance)
            topk by (UUID) (1, timestamp(gpuwarden_device_up{UUID!=""}))
          )

      - record: gpuwarden:device:gpus
        expr: |
          max by (cluster, node_name, gpu, UUID, GPU_I_ID) (
            gpuwarden_device_share_ratio and gpuwarden:internal:device
          )

      # A job's series may carry the agent's own namespace and pod, as target labels. So does a
      # pod's where there is an exported_pod, and then it would name the wrong owner.
      - record: gpuwarden:holding:info
        expr: |
          label_join(
            group by (cluster, node_name, gpu, UUID, GPU_I_ID, source, job_id, user, account, partition) (
              timestamp(gpuwarden_owner_info{source=~"slurm|job_files"})
              >= on (node_name, UUID, GPU_I_ID, job, instance) group_left () gpuwarden:internal:device
            ),
            "owner", "", "job_id"
          )
          or
          label_join(
            group by (cluster, node_name, gpu, UUID, GPU_I_ID, source, namespace, pod, pod_uid) (
              timestamp(gpuwarden_owner_info{source="kubelet", exported_namespace="", exported_pod=""})
              >= on (node_name, UUID, GPU_I_ID, job, instance) group_left () gpuwarden:internal:device
            ),
            "owner", "/", "namespace", "pod"
          )

      - record: gpuwarden:internal:holders
        expr: count by (UUID, GPU_I_ID, source) (gpuwarden:holding:info)

      # Sharers' own series, under the same `owner` label.
      - record: gpuwarden:internal:sharer
        expr: |
          label_replace(
            label_join(
              (
                label_replace(gpuwarden_owner_share_ratio, "of", "share", "", "")
                or label_replace(gpuwarden_owner_memory_bytes, "of", "memory", "", "")
                or label_replace(gpuwarden_owner_utilization_ratio, "of", "activity", "", "")
              )
              and ignoring (of) (
                timestamp(gpuwarden_owner_share_ratio{source=~"slurm|job_files|kubelet"})
                >= on (node_name, UUID, GPU_I_ID, job, instance) group_left () gpuwarden:internal:device
              ),
              "owner", "/", "namespace", "pod"
            ),
            "owner", "$1", "job_id", "(.+)"
          )

      # A pod's containers add up, if the figure is known for all of them.
      - record: gpuwarden:internal:sharer_total
        expr: |
          sum by (UUID, GPU_I_ID, source, owner, of) (gpuwarden:internal:sharer)
          and (
            count by (UUID, GPU_I_ID, source, owner, of) (gpuwarden:internal:sharer)
            == ignoring (of) group_left ()
            count by (UUID, GPU_I_ID, source, owner) (gpuwarden:internal:sharer{of="share"})
          )

      # Rates
      #
      # rate() would give a new owner its predecessor's work, under-read a young series and outlive
      # the counter. irate() jumps when scrapes and the agent's cycles are out of step. So these
      # rules divide by the agent's own clock, within a run: the time for which a counter has been
      # there, without a reset, under the same holders.

      # In one rule, so that the counters and the clock come from the same scrape.
      # A slice gets its board's energy, and is weighted later.
      - record: gpuwarden:internal:counter
        expr: |
          label_replace(gpuwarden_device_busy_seconds_total, "of", "busy", "", "")
          or label_replace(
            (gpuwarden_device_up == 1)
            * ignoring (node_name, GPU_I_ID) group_left () gpuwarden_board_energy_joules_total,
            "of", "energy", "", ""
          )
          or label_replace(
            (gpuwarden_device_up == 1)
            * ignoring (node_name, gpu, UUID, GPU_I_ID, source) group_left ()
            gpuwarden_source_last_success_timestamp_seconds{source="nvml"},
            "of", "clock", "", ""
          )

      - record: gpuwarden:internal:read_at
        expr: |
          0 * gpuwarden:internal:counter{of!="clock"}
          + ignoring (of) group_left () gpuwarden:internal:counter{of="clock"}

      - record: gpuwarden:internal:run_began_at
        expr: |
          (
            gpuwarden:internal:run_began_at offset 1ms
            and gpuwarden:internal:counter >= gpuwarden:internal:counter offset 1ms
            and gpuwarden:internal:read_at >= gpuwarden:internal:read_at offset 1ms
            unless on (UUID, GPU_I_ID) (gpuwarden:holding:info unless gpuwarden:holding:info offset 1ms)
            unless on (UUID, GPU_I_ID) (gpuwarden:holding:info offset 1ms unless gpuwarden:holding:info)
          )
          or gpuwarden:internal:read_at

      - record: gpuwarden:internal:run_began_with
        expr: |
          (gpuwarden:internal:counter and gpuwarden:internal:read_at == gpuwarden:internal:run_began_at)
          or (gpuwarden:internal:run_began_with offset 1ms and gpuwarden:internal:read_at)

      # Over two minutes, else over the run. At a change of holders it is over the last step, so
      # that the board and those who stay have no gap.
      - record: gpuwarden:internal:rate
        expr: |
          (
            (gpuwarden:internal:counter - gpuwarden:internal:counter offset 2m)
            / (gpuwarden:internal:read_at - gpuwarden:internal:read_at offset 2m > 0)
            and gpuwarden:internal:read_at offset 2m > gpuwarden:internal:run_began_at
          )
          or
            (gpuwarden:internal:counter - gpuwarden:internal:run_began_with)
            / (gpuwarden:internal:read_at - gpuwarden:internal:run_began_at > 0)
          or
            (gpuwarden:internal:counter - gpuwarden:internal:counter offset 1ms >= 0)
            / (gpuwarden:internal:read_at - gpuwarden:internal:read_at offset 1ms > 0)

      # Devices and boards

      - record: gpuwarden:device:activity_ratio
        expr: |
          max by (cluster, node_name, gpu, UUID, GPU_I_ID) (
            clamp_max(gpuwarden:internal:rate{of="busy"}, 1) and ignoring (of) gpuwarden:internal:device
          )

      - record: gpuwarden:device:memory_used_bytes
        expr: |
          max by (cluster, node_name, gpu, UUID, GPU_I_ID) (
            gpuwarden_device_memory_used_bytes and gpuwarden:internal:device
          )

      - record: gpuwarden:device:estimated_power_watts
        expr: |
          gpuwarden:device:gpus
          * max by (cluster, node_name, gpu, UUID, GPU_I_ID) (
            gpuwarden:internal:rate{of="energy"} and ignoring (of) gpuwarden:internal:device
          )

      - record: gpuwarden:device:allocated
        expr: |
          max by (cluster, node_name, gpu, UUID, GPU_I_ID) (
            gpuwarden_device_allocated and gpuwarden:internal:device
          )

      # A device is not judged by the time before it was handed out.
      - record: gpuwarden:device:idle
        expr: |
          (gpuwarden:device:allocated == 0)
          or (
            gpuwarden:device:allocated * (gpuwarden:device:activity_ratio < bool 0.01)
            and on (UUID, GPU_I_ID) (gpuwarden:holding:info and gpuwarden:holding:info offset 1ms)
          )

      - record: gpuwarden:board:activity_ratio
        expr: |
          sum without (GPU_I_ID) (gpuwarden:device:activity_ratio * gpuwarden:device:gpus)
          unless on (UUID) (
            gpuwarden:internal:device{GPU_I_ID!=""}
            unless on (UUID, GPU_I_ID) (gpuwarden:device:activity_ratio and gpuwarden:device:gpus)
          )

      - record: gpuwarden:board:power_watts
        expr: |
          max by (cluster, node_name, gpu, UUID) (
            gpuwarden:internal:rate{of="energy", GPU_I_ID=""} and ignoring (of) gpuwarden:internal:device
          )

      # Nodes: from device series, since a device can have owners from several sources

      - record: gpuwarden:node:allocated_gpus
        expr: sum by (cluster, node_name) (gpuwarden:device:gpus * gpuwarden:device:allocated)

      - record: gpuwarden:node:idle_gpus
        expr: sum by (cluster, node_name) (gpuwarden:device:gpus * gpuwarden:device:idle)

      - record: gpuwarden:node:unmeasured_gpus
        expr: |
          sum by (cluster, node_name) (
            gpuwarden:device:gpus * (0 * gpuwarden:device:idle or gpuwarden:device:allocated)
          )

      - record: gpuwarden:node:free_gpus
        expr: |
          sum by (cluster, node_name) (
            gpuwarden:device:gpus * (1 - gpuwarden:device:allocated)
            * on (cluster, node_name, UUID, GPU_I_ID) (gpuwarden_device_up and gpuwarden:internal:device)
          )

      - record: gpuwarden:node:unknown_gpus
        expr: |
          sum by (cluster, node_name) (
            (0 * gpuwarden:device:gpus and gpuwarden:device:allocated) or gpuwarden:device:gpus
          )

      # Holdings: one owner on one device

      - record: gpuwarden:holding:gpus
        expr: |
          (
            (gpuwarden:holding:info and on (UUID, GPU_I_ID, source) gpuwarden:internal:holders == 1)
            or gpuwarden:holding:info
            * on (UUID, GPU_I_ID, source, owner) group_left () gpuwarden:internal:sharer_total{of="share"}
          )
          * on (UUID, GPU_I_ID) group_left () gpuwarden:device:gpus

      - record: gpuwarden:holding:memory_used_bytes
        expr: |
          (gpuwarden:holding:info and on (UUID, GPU_I_ID, source) gpuwarden:internal:holders == 1)
          * on (UUID, GPU_I_ID) group_left () gpuwarden:device:memory_used_bytes
          or
          (gpuwarden:holding:info and on (UUID, GPU_I_ID, source) gpuwarden:internal:holders > 1)
          * on (UUID, GPU_I_ID, source, owner) group_left () gpuwarden:internal:sharer_total{of="memory"}

      # The device's rate is an owner's own only if it was alone at both ends of the last step.
      - record: gpuwarden:holding:activity_ratio
        expr: |
          (
            gpuwarden:holding:info and gpuwarden:holding:info offset 1ms
            and on (UUID, GPU_I_ID, source) gpuwarden:internal:holders == 1
            and on (UUID, GPU_I_ID, source) gpuwarden:internal:holders offset 1ms == 1
          )
          * on (UUID, GPU_I_ID) group_left () gpuwarden:device:activity_ratio
          or
          (gpuwarden:holding:info and on (UUID, GPU_I_ID, source) gpuwarden:internal:holders > 1)
          * on (UUID, GPU_I_ID, source, owner) group_left ()
          clamp_max(gpuwarden:internal:sharer_total{of="activity"}, 1)

      - record: gpuwarden:holding:estimated_power_watts
        expr: |
          (gpuwarden:holding:gpus and gpuwarden:holding:info offset 1ms)
          * on (UUID, GPU_I_ID) group_left ()
          (gpuwarden:device:estimated_power_watts / gpuwarden:device:gpus)

      # Owners: over all their devices and nodes. A total with an unknown term is left out.

      - record: gpuwarden:owner:gpus
        expr: |
          sum without (node_name, gpu, UUID, GPU_I_ID) (gpuwarden:holding:gpus)
          unless on (cluster, source, owner) (gpuwarden:holding:info unless gpuwarden:holding:gpus)

      - record: gpuwarden:owner:memory_used_bytes
        expr: |
          sum without (node_name, gpu, UUID, GPU_I_ID) (gpuwarden:holding:memory_used_bytes)
          unless on (cluster, source, owner)
          (gpuwarden:holding:info unless gpuwarden:holding:memory_used_bytes)

      # Weighted by the device's size: a sharer's activity is already a part of the whole device.
      - record: gpuwarden:owner:activity_ratio
        expr: |
          sum without (node_name, gpu, UUID, GPU_I_ID) (
            gpuwarden:holding:activity_ratio * on (UUID, GPU_I_ID) group_left () gpuwarden:device:gpus
          )
          / sum without (node_name, gpu, UUID, GPU_I_ID) (
            gpuwarden:holding:info * on (UUID, GPU_I_ID) group_left () gpuwarden:device:gpus
          )
          unless on (cluster, source, owner) (
            gpuwarden:holding:info
            unless (gpuwarden:holding:activity_ratio and on (UUID, GPU_I_ID) gpuwarden:device:gpus)
          )

      - record: gpuwarden:owner:estimated_power_watts
        expr: |
          sum without (node_name, gpu, UUID, GPU_I_ID) (gpuwarden:holding:estimated_power_watts)
          unless on (cluster, source, owner)
          (gpuwarden:holding:info unless gpuwarden:holding:estimated_power_watts)
