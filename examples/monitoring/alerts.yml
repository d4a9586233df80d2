# Prometheus rules for the metrics that each slot writes for node_exporter.
groups:
  - name: gpu-runner
    rules:
      - alert: SlotQuarantined
        expr: gpu_runner_slot_state{state="quarantined"} == 1
        for: 5m
        annotations:
          summary: "Slot {{ $labels.slot }} of {{ $labels.instance }} is quarantined; see gpu-runner status"
      - alert: SlotCannotRegister
        expr: gpu_runner_slot_state{state="waiting"} == 1
        for: 30m
        annotations:
          summary: "Slot {{ $labels.slot }} of {{ $labels.instance }} is not on offer to {{ $labels.service }}"
      - alert: SupervisorSilent
        expr: time() - gpu_runner_slot_heartbeat_seconds > 900
        annotations:
          summary: "The supervisor of slot {{ $labels.slot }} of {{ $labels.instance }} has stopped"
      - alert: JobsLost
        expr: increase(gpu_runner_jobs_total{result="lost"}[1h]) > 2
        annotations:
          summary: "Runners of slot {{ $labels.slot }} of {{ $labels.instance }} die during jobs"
      - alert: JobsLeaveGpusIdle
        expr: max_over_time(gpu_runner_last_job_gpu_utilization_ratio[1d]) < 0.01
        for: 1d
        annotations:
          summary: "The jobs on slot {{ $labels.slot }} of {{ $labels.instance }} could run without a GPU"
