# It scrapes nothing: the collector pushes.
global:
  evaluation_interval: 15s
rule_files: [alerts.yaml]
