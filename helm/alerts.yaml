groups:
  - name: berth
    rules:
      - alert: BerthNoLeader
        expr: max(berth_leader) == 0 or absent(berth_leader)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No Berth controller leads
          description: Running jobs go on, and nothing starts. The controllers' logs say why.
      - alert: BerthNodeUnreachable
        expr: max by (berth_node) (berth_node_state{berth_state="unreachable"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.berth_node }} is unreachable
          description: Its jobs may still run. Start its agent, or if it is gone for good, run `ctl nodes remove {{ $labels.berth_node }}`.
      - alert: BerthGpuUnhealthy
        expr: max by (berth_node, berth_gpu_index) (berth_gpu_state{berth_state="unhealthy"}) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.berth_gpu_index }} of {{ $labels.berth_node }} is unhealthy
          description: It gets no new work. `ctl nodes` says why.
      - alert: BerthGpuAllocatedButIdle
        expr: |
          max by (berth_node, berth_gpu_index) (max_over_time(hw_gpu_utilization_ratio[5m])) < 0.02
          and max by (berth_node, berth_gpu_index) (berth_gpu_state{berth_state="allocated"}) == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: GPU {{ $labels.berth_gpu_index }} of {{ $labels.berth_node }} is allocated but idle
          description: A job has held it for half an hour without using it. `ctl nodes` names the job.
