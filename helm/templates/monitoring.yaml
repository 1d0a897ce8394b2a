{{- $name := include "berth.name" . }}
{{- $labels := include "berth.labels" (list . "monitoring") }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
    {{- include "berth.texts" .Values.serviceMonitor.labels | indent 4 }}
spec:
  selector:
    matchLabels: {{- include "berth.selector" (list . "metrics") | nindent 6 }}
  endpoints:
    - {port: metrics, interval: {{ .Values.serviceMonitor.interval }}}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
    {{- include "berth.texts" .Values.prometheusRule.labels | indent 4 }}
spec: {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard-{{ base $path | trimSuffix ".json" }}
  labels: {{- $labels | nindent 4 }}
    {{- include "berth.texts" $.Values.dashboards.labels | indent 4 }}
data:
  berth-{{ base $path }}: {{ $.Files.Get $path | quote }}
{{- end }}
{{- end }}
