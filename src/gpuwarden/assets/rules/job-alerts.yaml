# gpuwarden's optional alerts about jobs and pods. They need recording.yaml, and
# docs/health-alerts.md explains them.
#
# Each counts the minutes in which its condition held, instead of using `for`. So a restart of the
# agent does not start the wait again, and a minute that was not measured is no evidence.
groups:
  - name: gpuwarden-jobs
    interval: 1m
    rules:
      - alert: GpusHeldIdle
        expr: |
          sum without (node_name, gpu, UUID, GPU_I_ID) (
            gpuwarden:holding:gpus
            and count_over_time((gpuwarden:holding:idle_ratio > 0.95)[30m:1m]) >= 28
          )
        labels:
          severity: info
        annotations:
          summary: >-
            {{ if $labels.job_id }}Job{{ else }}Pod{{ end }} {{ $labels.owner }}
            {{- with $labels.user }} of {{ . }}{{ end }} has left {{ printf "%.4g" $value }}
            GPU{{ if ne $value 1.0 }}s{{ end }} idle for half an hour
          description: >-
            Nobody else can use what it holds. End it, or ask for fewer GPUs next time.
            'gpuwarden report {{ if $labels.job_id }}job{{ else }}pod{{ end }}' shows which GPUs are idle.

      # If more than a quarter of the peers are apart, the work is uneven, and none is a straggler.
      - alert: GpuStraggler
        expr: |
          label_replace(
            count_over_time((
              abs(gpuwarden:holding:activity_deviation) > 0.3
              and on (cluster, source, owner, model, profile) (
                count by (cluster, source, owner, model, profile) (abs(gpuwarden:holding:activity_deviation) > 0.3)
                <= clamp_min(count by (cluster, source, owner, model, profile) (gpuwarden:holding:activity_deviation) / 4, 1)
              )
            )[15m:1m]) >= 13,
            "reason", "activity", "", ""
          )
          and ignoring (model, profile, reason) gpuwarden:holding:info
          or
          label_replace(
            count_over_time((gpuwarden:holding:relative_clock_ratio < 0.85)[15m:1m]) >= 13,
            "reason", "clock", "", ""
          )
          and ignoring (model, profile, reason) gpuwarden:holding:info
        labels:
          severity: warning
        annotations:
          summary: >-
            GPU {{ $labels.gpu }}{{ with $labels.GPU_I_ID }} slice {{ . }}{{ end }} on {{ $labels.node_name }}
            {{ if eq $labels.reason "clock" }}has a lower clock than{{ else }}differs in activity from{{ end }}
            the other GPUs of {{ if $labels.job_id }}job{{ else }}pod{{ end }} {{ $labels.owner }}
          description: >-
            {{ if eq $labels.reason "clock" -}}
            The other GPUs may be waiting for it. Run 'gpuwarden status' on the node, and check the GPU's cooling and power limit.
            {{- else -}}
            If 'gpuwarden status' on the node shows no issue and the clock is normal, check how the program divides its work.
            {{- end }}
