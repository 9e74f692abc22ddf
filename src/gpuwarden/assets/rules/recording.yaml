# gpuwarden's recording rules. docs/prometheus.md says what each means and when it is absent.
#
# Keep each group whole and in this order: a rule reads what those above it have just recorded.
# A series that ends while Prometheus is down gets no staleness marker, and a plain selector finds
# it for five more minutes. So no rule reads one that way:
#   last_over_time(x[1ms])    is a recorded series in this evaluation;
#   x offset 1ms              is one in the previous evaluation, once its timestamp has been checked;
#   timestamp(x) >= device    keeps a scraped series to its board's newest scrape.
# The gpuwarden:internal:* series are working values and may change between releases.
groups:
  - name: gpuwarden
    rules:
      # The time of the previous evaluation, or 0 if that is too long ago to compare with.
      - record: gpuwarden:internal:previous_evaluation
        expr: max(timestamp(gpuwarden:internal:previous_evaluation offset 1ms) > time() - 150) or vector(0)

      # Devices and their holders

      # One series per device, from the newest scrape of its board, since a replaced agent's
      # series may still exist beside the new one's. The value is the time of that scrape.
      - record: gpuwarden:internal:device
        expr: |
          topk by (UUID, GPU_I_ID) (1,
            timestamp(gpuwarden_device_up)
            == on (UUID, job, instance) group_left ()
            topk by (UUID) (1, timestamp(gpuwarden_device_up{UUID!=""}) > time() - 150)
          )

      - record: gpuwarden:device:gpus
        expr: |
          max by (cluster, node_name, gpu, UUID, GPU_I_ID) (
            gpuwarden_device_share_ratio
            and timestamp(gpuwarden_device_share_ratio) >= last_over_time(gpuwarden:internal:device[1ms])
          )

      # Any series may carry the agent's own namespace and pod, as target labels. Only the source
      # kubelet has an owner's, which Prometheus renames to exported_* unless it honours labels.
      - record: gpuwarden:holding:info
        expr: |
          label_join(
            group by (cluster, node_name, gpu, UUID, GPU_I_ID, source, job_id, user, account, partition) (
              timestamp(gpuwarden_owner_info{source=~"slurm|job_files"})
              >= on (node_name, UUID, GPU_I_ID, job, instance) group_left ()
              last_over_time(gpuwarden:internal:device[1ms])
            ),
            "owner", "", "job_id"
          )
          or
          label_join(
            group by (cluster, node_name, gpu, UUID, GPU_I_ID, source, namespace, pod, pod_uid) (
              label_replace(
                label_replace(
                  timestamp(gpuwarden_owner_info{source="kubelet"}),
                  "namespace", "$1", "exported_namespace", "(.+)"
                ),
                "pod", "$1", "exported_pod", "(.+)"
              )
              >= on (node_name, UUID, GPU_I_ID, job, instance) group_left ()
              last_over_time(gpuwarden:internal:device[1ms])
            ),
            "owner", "/", "namespace", "pod"
          )

      - record: gpuwarden:internal:holders
        expr: count by (UUID, GPU_I_ID, source) (last_over_time(gpuwarden:holding:info[1ms]))

      # Devices whose holders have changed since the previous evaluation.
      - record: gpuwarden:internal:changed
        expr: |
          group by (UUID, GPU_I_ID, source) (
            (
              last_over_time(gpuwarden:holding:info[1ms])
              unless timestamp(gpuwarden:holding:info offset 1ms)
                == scalar(gpuwarden:internal:previous_evaluation)
            )
            or (
              timestamp(gpuwarden:holding:info offset 1ms)
                == scalar(gpuwarden:internal:previous_evaluation)
              unless last_over_time(gpuwarden:holding:info[1ms])
            )
          )

      # The series of each owner on a shared device, under the same `owner` label.
      - record: gpuwarden:internal:sharer
        expr: |
          label_replace(
            label_join(
              label_replace(
                label_replace(
                  (
                    label_replace(gpuwarden_owner_share_ratio, "of", "share", "", "")
                    or label_replace(
                      gpuwarden_owner_memory_bytes
                      and timestamp(gpuwarden_owner_memory_bytes) == timestamp(gpuwarden_owner_share_ratio),
                      "of", "memory", "", ""
                    )
                    or label_replace(
                      gpuwarden_owner_utilization_ratio
                      and timestamp(gpuwarden_owner_utilization_ratio) == timestamp(gpuwarden_owner_share_ratio),
                      "of", "activity", "", ""
                    )
                  )
                  and ignoring (of) (
                    timestamp(gpuwarden_owner_share_ratio{source=~"slurm|job_files|kubelet"})
                    >= on (node_name, UUID, GPU_I_ID, job, instance) group_left ()
                    last_over_time(gpuwarden:internal:device[1ms])
                  ),
                  "namespace", "$1", "exported_namespace", "(.+)"
                ),
                "pod", "$1", "exported_pod", "(.+)"
              ),
              "owner", "/", "namespace", "pod"
            ),
            "owner", "$1", "job_id", "(.+)"
          )

      # A pod's containers add up, if the figure is known for all of them.
      - record: gpuwarden:internal:sharer_total
        expr: |
          sum by (UUID, GPU_I_ID, source, owner, of) (last_over_time(gpuwarden:internal:sharer[1ms]))
          and (
            count by (UUID, GPU_I_ID, source, owner, of) (last_over_time(gpuwarden:internal:sharer[1ms]))
            == ignoring (of) group_left ()
            count by (UUID, GPU_I_ID, source, owner) (last_over_time(gpuwarden:internal:sharer{of="share"}[1ms]))
          )

      # Readings

      # These are in one rule, so that the counters and the clock come from the same scrape.
      # A slice gets its board's energy, and is weighted later. Its node_name may be its pod's.
      - record: gpuwarden:internal:counter
        expr: |
          label_replace(
            gpuwarden_device_busy_seconds_total
            and timestamp(gpuwarden_device_busy_seconds_total) == timestamp(gpuwarden_device_up),
            "of", "busy", "", ""
          )
          or label_replace(
            (gpuwarden_device_up == 1)
            * ignoring (node_name, GPU_I_ID) group_left () (
              gpuwarden_board_energy_joules_total
              and timestamp(gpuwarden_board_energy_joules_total) == ignoring (node_name) group_left ()
              max without (node_name) (timestamp(gpuwarden_device_up))
            ),
            "of", "energy", "", ""
          )
          or label_replace(
            gpuwarden_device_read_timestamp_seconds
            and timestamp(gpuwarden_device_read_timestamp_seconds) == timestamp(gpuwarden_device_up),
            "of", "clock", "", ""
          )

      - record: gpuwarden:internal:read_at
        expr: |
          0 * last_over_time(gpuwarden:internal:counter{of!="clock"}[1ms])
          + ignoring (of) group_left () last_over_time(gpuwarden:internal:counter{of="clock"}[1ms])

      # The time of the present reading, for each source's holders.
      - record: gpuwarden:internal:clock
        expr: |
          0 * last_over_time(gpuwarden:internal:holders[1ms])
          + on (UUID, GPU_I_ID) group_left () (
            last_over_time(gpuwarden:internal:counter{of="clock"}[1ms])
            and ignoring (of) last_over_time(gpuwarden:internal:device[1ms])
          )

      # The first reading that is these holders' own. Holders also change between readings, so the
      # one that they first appear with counts only if it is new, and about as young as the default
      # interval makes it. Otherwise it is the next.
      - record: gpuwarden:internal:own_from
        expr: |
          (
            gpuwarden:internal:own_from offset 1ms <= last_over_time(gpuwarden:internal:clock[1ms])
            and timestamp(gpuwarden:internal:own_from offset 1ms)
              == scalar(gpuwarden:internal:previous_evaluation)
            unless last_over_time(gpuwarden:internal:changed[1ms])
          )
          or (
            last_over_time(gpuwarden:internal:clock[1ms]) != gpuwarden:internal:clock offset 1ms
            unless last_over_time(gpuwarden:internal:changed[1ms])
          )
          or (
            last_over_time(gpuwarden:internal:clock[1ms])
            and abs(
              last_over_time(gpuwarden:internal:clock[1ms])
              - on (UUID, GPU_I_ID) group_left () last_over_time(gpuwarden:internal:device[1ms])
            ) <= 6
            unless on (UUID, GPU_I_ID) (
              last_over_time(gpuwarden:internal:counter{of="clock"}[1ms])
              == gpuwarden:internal:counter{of="clock"} offset 1ms
              and ignoring (of) last_over_time(gpuwarden:internal:device[1ms])
            )
          )

      # Holders that have two readings of their own, so that the device's rates are theirs.
      - record: gpuwarden:internal:settled
        expr: last_over_time(gpuwarden:internal:clock[1ms]) > last_over_time(gpuwarden:internal:own_from[1ms])

      # Rates
      #
      # rate() would give a new owner its predecessor's work, under-read a young series and outlive
      # the counter. irate() jumps when scrapes and the agent's cycles are out of step. So these
      # rules divide by the time of the readings, within a run: the time for which a counter has
      # been measured, without a reset, under the same holders.

      # The seconds that a counter has measured since the previous evaluation: 0 without a new
      # reading. While profiling warms up the busy counter is served but stands still, and the
      # scrape that says so may lie between two evaluations.
      - record: gpuwarden:internal:step
        expr: |
          last_over_time(gpuwarden:internal:read_at[1ms]) - gpuwarden:internal:read_at offset 1ms >= 0
          and timestamp(gpuwarden:internal:read_at offset 1ms)
            == scalar(gpuwarden:internal:previous_evaluation)
          and last_over_time(gpuwarden:internal:counter[1ms]) >= gpuwarden:internal:counter offset 1ms
          unless ignoring (state) label_replace(
            (
              timestamp(gpuwarden_profiling_state{state="warming"})
              or max_over_time(timestamp(gpuwarden_profiling_state{state="warming"})[150s:1s])
            )
            > on (UUID, GPU_I_ID) group_left ()
            max by (UUID, GPU_I_ID) (gpuwarden:internal:device offset 1ms),
            "of", "busy", "", ""
          )

      - record: gpuwarden:internal:run_began_at
        expr: |
          (
            gpuwarden:internal:run_began_at offset 1ms and last_over_time(gpuwarden:internal:step[1ms])
            unless on (UUID, GPU_I_ID) last_over_time(gpuwarden:internal:changed[1ms])
            unless on (UUID, GPU_I_ID)
            last_over_time(gpuwarden:internal:clock[1ms]) == last_over_time(gpuwarden:internal:own_from[1ms])
          )
          or last_over_time(gpuwarden:internal:read_at[1ms])

      - record: gpuwarden:internal:run_began_with
        expr: |
          (
            last_over_time(gpuwarden:internal:counter[1ms])
            and last_over_time(gpuwarden:internal:read_at[1ms])
              == last_over_time(gpuwarden:internal:run_began_at[1ms])
          )
          or (gpuwarden:internal:run_began_with offset 1ms and last_over_time(gpuwarden:internal:step[1ms]))

      # As before without a new reading. Else over two minutes, else over the run. At a change of
      # holders it is over the last step, so that the board and those who stay have no gap.
      - record: gpuwarden:internal:rate
        expr: |
          (
            gpuwarden:internal:rate offset 1ms and last_over_time(gpuwarden:internal:step[1ms]) == 0
            and timestamp(gpuwarden:internal:rate offset 1ms)
              == scalar(gpuwarden:internal:previous_evaluation)
          )
          or (
            (last_over_time(gpuwarden:internal:counter[1ms]) - gpuwarden:internal:counter offset 2m)
            / (last_over_time(gpuwarden:internal:read_at[1ms]) - gpuwarden:internal:read_at offset 2m > 0)
            and gpuwarden:internal:read_at offset 2m > last_over_time(gpuwarden:internal:run_began_at[1ms])
          )
          or
            (
              last_over_time(gpuwarden:internal:counter[1ms])
              - last_over_time(gpuwarden:internal:run_began_with[1ms])
            ) / (
              last_over_time(gpuwarden:internal:read_at[1ms])
              - last_over_time(gpuwarden:internal:run_began_at[1ms]) > 0
            )
          or
            (last_over_time(gpuwarden:internal:counter[1ms]) - gpuwarden:internal:counter offset 1ms)
            / (last_over_time(gpuwarden:internal:step[1ms]) > 0)

      # Devices and boards

      - record: gpuwarden:device:activity_ratio
        expr: |
          max by (cluster, node_name, gpu, UUID, GPU_I_ID) (
            clamp_max(last_over_time(gpuwarden:internal:rate{of="busy"}[1ms]), 1)
            and ignoring (of) last_over_time(gpuwarden:internal:device[1ms])
          )

      - record: gpuwarden:device:memory_used_bytes
        expr: |
          max by (cluster, node_name, gpu, UUID, GPU_I_ID) (
            gpuwarden_device_memory_used_bytes
            and timestamp(gpuwarden_device_memory_used_bytes) >= last_over_time(gpuwarden:internal:device[1ms])
          )

      - record: gpuwarden:device:estimated_power_watts
        expr: |
          last_over_time(gpuwarden:device:gpus[1ms])
          * max by (cluster, node_name, gpu, UUID, GPU_I_ID) (
            last_over_time(gpuwarden:internal:rate{of="energy"}[1ms])
            and ignoring (of) last_over_time(gpuwarden:internal:device[1ms])
          )

      - record: gpuwarden:device:allocated
        expr: |
          max by (cluster, node_name, gpu, UUID, GPU_I_ID) (
            gpuwarden_device_allocated
            and timestamp(gpuwarden_device_allocated) >= last_over_time(gpuwarden:internal:device[1ms])
          )

      # The time before a device was allocated does not count towards calling it idle.
      - record: gpuwarden:device:idle
        expr: |
          (last_over_time(gpuwarden:device:allocated[1ms]) == 0)
          or (
            last_over_time(gpuwarden:device:allocated[1ms])
            * (last_over_time(gpuwarden:device:activity_ratio[1ms]) < bool 0.01)
            and on (UUID, GPU_I_ID) last_over_time(gpuwarden:internal:settled[1ms])
          )

      - record: gpuwarden:board:activity_ratio
        expr: |
          sum without (GPU_I_ID) (
            last_over_time(gpuwarden:device:activity_ratio[1ms]) * last_over_time(gpuwarden:device:gpus[1ms])
          )
          unless on (UUID) (
            last_over_time(gpuwarden:internal:device{GPU_I_ID!=""}[1ms])
            unless on (UUID, GPU_I_ID)
            (last_over_time(gpuwarden:device:activity_ratio[1ms]) and last_over_time(gpuwarden:device:gpus[1ms]))
          )

      - record: gpuwarden:board:power_watts
        expr: |
          max by (cluster, node_name, gpu, UUID) (
            last_over_time(gpuwarden:internal:rate{of="energy", GPU_I_ID=""}[1ms])
            and ignoring (of) last_over_time(gpuwarden:internal:device[1ms])
          )

      # Nodes: from device series, since a device can have owners from several sources

      - record: gpuwarden:node:allocated_gpus
        expr: |
          sum by (cluster, node_name) (
            last_over_time(gpuwarden:device:gpus[1ms]) * last_over_time(gpuwarden:device:allocated[1ms])
          )

      - record: gpuwarden:node:idle_gpus
        expr: |
          sum by (cluster, node_name) (
            last_over_time(gpuwarden:device:gpus[1ms]) * last_over_time(gpuwarden:device:idle[1ms])
          )

      # Of the same devices as idle_gpus, so that allocated less unmeasured less busy is what idles.
      - record: gpuwarden:node:busy_gpus
        expr: |
          sum by (cluster, node_name) (
            last_over_time(gpuwarden:device:gpus[1ms])
            * (
              (last_over_time(gpuwarden:device:allocated[1ms]) == 0)
              or (last_over_time(gpuwarden:device:activity_ratio[1ms]) and last_over_time(gpuwarden:device:idle[1ms]))
            )
          )

      - record: gpuwarden:node:unmeasured_gpus
        expr: |
          sum by (cluster, node_name) (
            last_over_time(gpuwarden:device:gpus[1ms])
            * (0 * last_over_time(gpuwarden:device:idle[1ms]) or last_over_time(gpuwarden:device:allocated[1ms]))
          )

      - record: gpuwarden:node:free_gpus
        expr: |
          sum by (cluster, node_name) (
            last_over_time(gpuwarden:device:gpus[1ms]) * (1 - last_over_time(gpuwarden:device:allocated[1ms]))
            * on (cluster, node_name, UUID, GPU_I_ID) (
              (
                gpuwarden_device_healthy == 0
                and timestamp(gpuwarden_device_healthy) >= last_over_time(gpuwarden:internal:device[1ms])
              )
              or (gpuwarden_device_up and last_over_time(gpuwarden:internal:device[1ms]))
            )
          )

      - record: gpuwarden:node:unknown_gpus
        expr: |
          sum by (cluster, node_name) (
            (0 * last_over_time(gpuwarden:device:gpus[1ms]) and last_over_time(gpuwarden:device:allocated[1ms]))
            or last_over_time(gpuwarden:device:gpus[1ms])
          )

      # Holdings: one owner on one device

      - record: gpuwarden:holding:gpus
        expr: |
          (
            (
              last_over_time(gpuwarden:holding:info[1ms])
              and on (UUID, GPU_I_ID, source) last_over_time(gpuwarden:internal:holders[1ms]) == 1
            )
            or last_over_time(gpuwarden:holding:info[1ms])
            * on (UUID, GPU_I_ID, source, owner) group_left ()
            last_over_time(gpuwarden:internal:sharer_total{of="share"}[1ms])
          )
          * on (UUID, GPU_I_ID) group_left () last_over_time(gpuwarden:device:gpus[1ms])

      - record: gpuwarden:holding:memory_used_bytes
        expr: |
          (
            last_over_time(gpuwarden:holding:info[1ms])
            and on (UUID, GPU_I_ID, source) last_over_time(gpuwarden:internal:holders[1ms]) == 1
            and on (UUID, GPU_I_ID, source) last_over_time(gpuwarden:internal:own_from[1ms])
          )
          * on (UUID, GPU_I_ID) group_left () last_over_time(gpuwarden:device:memory_used_bytes[1ms])
          or (
            last_over_time(gpuwarden:holding:info[1ms])
            and on (UUID, GPU_I_ID, source) last_over_time(gpuwarden:internal:holders[1ms]) > 1
          )
          * on (UUID, GPU_I_ID, source, owner) group_left ()
          last_over_time(gpuwarden:internal:sharer_total{of="memory"}[1ms])

      - record: gpuwarden:holding:activity_ratio
        expr: |
          (
            last_over_time(gpuwarden:holding:info[1ms])
            and on (UUID, GPU_I_ID, source) last_over_time(gpuwarden:internal:holders[1ms]) == 1
            and on (UUID, GPU_I_ID, source) last_over_time(gpuwarden:internal:settled[1ms])
          )
          * on (UUID, GPU_I_ID) group_left () last_over_time(gpuwarden:device:activity_ratio[1ms])
          or (
            last_over_time(gpuwarden:holding:info[1ms])
            and on (UUID, GPU_I_ID, source) last_over_time(gpuwarden:internal:holders[1ms]) > 1
          )
          * on (UUID, GPU_I_ID, source, owner) group_left ()
          clamp_max(last_over_time(gpuwarden:internal:sharer_total{of="activity"}[1ms]), 1)

      # A sharer's activity is a part of the whole device, and may exceed its share.
      - record: gpuwarden:holding:idle_ratio
        expr: |
          clamp_min(
            1 - (
              last_over_time(gpuwarden:holding:activity_ratio[1ms])
              * on (UUID, GPU_I_ID) group_left () last_over_time(gpuwarden:device:gpus[1ms])
            ) / (last_over_time(gpuwarden:holding:gpus[1ms]) > 0),
            0
          )

      # An owner of a shared device keeps this figure while other owners come and go.
      - record: gpuwarden:holding:estimated_power_watts
        expr: |
          (
            last_over_time(gpuwarden:holding:gpus[1ms])
            and on (UUID, GPU_I_ID, source) last_over_time(gpuwarden:internal:settled[1ms])
            or last_over_time(gpuwarden:holding:gpus[1ms])
            and timestamp(gpuwarden:holding:estimated_power_watts offset 1ms)
              == scalar(gpuwarden:internal:previous_evaluation)
          )
          * on (UUID, GPU_I_ID) group_left () (
            last_over_time(gpuwarden:device:estimated_power_watts[1ms])
            / last_over_time(gpuwarden:device:gpus[1ms])
          )

      # Owners: over all their devices and nodes. A total with an unknown term is left out.

      - record: gpuwarden:owner:gpus
        expr: |
          sum without (node_name, gpu, UUID, GPU_I_ID) (last_over_time(gpuwarden:holding:gpus[1ms]))
          unless on (cluster, source, owner)
          (last_over_time(gpuwarden:holding:info[1ms]) unless last_over_time(gpuwarden:holding:gpus[1ms]))

      - record: gpuwarden:owner:memory_used_bytes
        expr: |
          sum without (node_name, gpu, UUID, GPU_I_ID) (last_over_time(gpuwarden:holding:memory_used_bytes[1ms]))
          unless on (cluster, source, owner) (
            last_over_time(gpuwarden:holding:info[1ms])
            unless last_over_time(gpuwarden:holding:memory_used_bytes[1ms])
          )

      # Weighted by the device's size: a sharer's activity is already a part of the whole device.
      - record: gpuwarden:owner:activity_ratio
        expr: |
          sum without (node_name, gpu, UUID, GPU_I_ID) (
            last_over_time(gpuwarden:holding:activity_ratio[1ms])
            * on (UUID, GPU_I_ID) group_left () last_over_time(gpuwarden:device:gpus[1ms])
          )
          / sum without (node_name, gpu, UUID, GPU_I_ID) (
            last_over_time(gpuwarden:holding:info[1ms])
            * on (UUID, GPU_I_ID) group_left () last_over_time(gpuwarden:device:gpus[1ms])
          )
          unless on (cluster, source, owner) (
            last_over_time(gpuwarden:holding:info[1ms])
            unless (
              last_over_time(gpuwarden:holding:activity_ratio[1ms])
              and on (UUID, GPU_I_ID) last_over_time(gpuwarden:device:gpus[1ms])
            )
          )

      - record: gpuwarden:owner:idle_ratio
        expr: |
          sum without (node_name, gpu, UUID, GPU_I_ID) (
            last_over_time(gpuwarden:holding:idle_ratio[1ms]) * last_over_time(gpuwarden:holding:gpus[1ms])
          )
          / last_over_time(gpuwarden:owner:gpus[1ms])
          unless on (cluster, source, owner)
          (last_over_time(gpuwarden:holding:info[1ms]) unless last_over_time(gpuwarden:holding:idle_ratio[1ms]))

      - record: gpuwarden:owner:estimated_power_watts
        expr: |
          sum without (node_name, gpu, UUID, GPU_I_ID) (
            last_over_time(gpuwarden:holding:estimated_power_watts[1ms])
          )
          unless on (cluster, source, owner) (
            last_over_time(gpuwarden:holding:info[1ms])
            unless last_over_time(gpuwarden:holding:estimated_power_watts[1ms])
          )

      # Stragglers: a device beside its peers, which are the owner's measured and unshared devices
      # of the same model and profile

      - record: gpuwarden:internal:peer_activity
        expr: |
          (
            last_over_time(gpuwarden:holding:activity_ratio[1ms])
            and on (UUID, GPU_I_ID, source) last_over_time(gpuwarden:internal:holders[1ms]) == 1
            and on (cluster, source, owner)
            count by (cluster, source, owner) (last_over_time(gpuwarden:holding:activity_ratio[1ms])) > 1
          )
          * on (UUID, GPU_I_ID) group_left (model, profile) group by (UUID, GPU_I_ID, model, profile) (
            timestamp(gpuwarden_device_info)
            >= on (UUID, GPU_I_ID, job, instance) group_left () last_over_time(gpuwarden:internal:device[1ms])
          )

      # A GPU with little work lowers its clock by itself.
      - record: gpuwarden:internal:peer_clock
        expr: |
          0 * (last_over_time(gpuwarden:internal:peer_activity[1ms]) >= 0.1)
          + on (UUID) group_left () max by (UUID) (
            gpuwarden_board_sm_clock_hertz
            and timestamp(gpuwarden_board_sm_clock_hertz) >= on (UUID, job, instance) group_left ()
            max by (UUID, job, instance) (last_over_time(gpuwarden:internal:device[1ms]))
          )

      # Both compare with the peers' median, or with the higher of only two.
      - record: gpuwarden:holding:activity_deviation
        expr: |
          last_over_time(gpuwarden:internal:peer_activity[1ms])
          - on (cluster, source, owner, model, profile) group_left () (
            (
              quantile by (cluster, source, owner, model, profile) (0.5, last_over_time(gpuwarden:internal:peer_activity[1ms]))
              and count by (cluster, source, owner, model, profile) (last_over_time(gpuwarden:internal:peer_activity[1ms])) > 2
              or max by (cluster, source, owner, model, profile) (last_over_time(gpuwarden:internal:peer_activity[1ms]))
              and count by (cluster, source, owner, model, profile) (last_over_time(gpuwarden:internal:peer_activity[1ms])) == 2
            ) >= 0.1
          )

      - record: gpuwarden:holding:relative_clock_ratio
        expr: |
          last_over_time(gpuwarden:internal:peer_clock[1ms])
          / on (cluster, source, owner, model, profile) group_left () (
            (
              quantile by (cluster, source, owner, model, profile) (0.5, last_over_time(gpuwarden:internal:peer_clock[1ms]))
              and count by (cluster, source, owner, model, profile) (last_over_time(gpuwarden:internal:peer_clock[1ms])) > 2
              or max by (cluster, source, owner, model, profile) (last_over_time(gpuwarden:internal:peer_clock[1ms]))
              and count by (cluster, source, owner, model, profile) (last_over_time(gpuwarden:internal:peer_clock[1ms])) == 2
            ) > 0
          )

  # A thin copy of the team counters, from which a month's usage is quick to read.
  - name: gpuwarden-teams
    interval: 5m
    rules:
      # The label `start` gives a counter that comes back from 0 a new series, and lets one go on
      # when its agent gets another address. The subquery finds the last value of one that has
      # ended since the previous evaluation.
      - record: gpuwarden:internal:team_counter
        expr: |
          max by (cluster, node_name, source, model, user, account, partition, namespace, start, of) (
            label_replace(label_replace(
              label_replace(
                last_over_time((
                  (
                    label_replace(gpuwarden_usage_gpu_seconds_total, "of", "gpu_seconds", "", "")
                    or label_replace(
                      gpuwarden_usage_measured_gpu_seconds_total - gpuwarden_usage_busy_gpu_seconds_total,
                      "of", "idle_gpu_seconds", "", ""
                    )
                    or label_replace(
                      gpuwarden_usage_gpu_seconds_total - gpuwarden_usage_measured_gpu_seconds_total,
                      "of", "unmeasured_gpu_seconds", "", ""
                    )
                    or label_replace(
                      gpuwarden_usage_energy_joules_total
                      and timestamp(gpuwarden_usage_energy_joules_total)
                        == timestamp(gpuwarden_usage_start_timestamp_seconds),
                      "of", "energy_joules", "", ""
                    )
                    or label_replace(gpuwarden_usage_start_timestamp_seconds, "of", "start_timestamp_seconds", "", "")
                  )
                  * ignoring (of, start) group_left (start)
                  count_values without () ("start", gpuwarden_usage_start_timestamp_seconds)
                )[6m:15s]),
                "namespace", "$1", "exported_namespace", "(.+)"
              ),
              "namespace", "", "source", "slurm|job_files"
            ), "namespace", "", "overflow", "true")
          )

      # Recorded when it has changed, and otherwise once a day.
      - record: gpuwarden:team:counter
        expr: |
          last_over_time(gpuwarden:internal:team_counter[1ms])
          unless last_over_time(gpuwarden:internal:team_counter[1ms]) == last_over_time(gpuwarden:team:counter[1d])

      # Tells a counter that is new from one that is older than these rules.
      - record: gpuwarden:team:recorded
        expr: group by (cluster) (gpuwarden_source_up)
