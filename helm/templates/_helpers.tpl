{{/* `helm upgrade --reuse-values` keeps an earlier chart's defaults, so a value that it lacked may be missing. */}}

{{/* Short enough to leave room for a job's id, point and task in a Pod's name. */}}
{{- define "berth.name" -}}
{{- $name := contains "berth" .Release.Name | ternary .Release.Name (printf "%s-berth" .Release.Name) -}}
{{- if gt (len $name) 40 }}{{ $name = printf "%s-%s" (trunc 33 $name | trimSuffix "-") (sha256sum $name | trunc 6) }}{{ end -}}
{{- $name -}}
{{- end }}

{{/* These two take a list: the root, and the component. */}}
{{- define "berth.selector" -}}
app.kubernetes.io/name: berth
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "berth.labels" -}}
{{ include "berth.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* Takes a mapping, and gives its values as text, which `--set` may have made numbers. */}}
{{- define "berth.texts" -}}
{{- range $key, $value := . }}
{{ $key | quote }}: {{ $value | toString | quote }}
{{- end }}
{{- end }}

{{- define "berth.imageName" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "berth.image" -}}
image: {{ include "berth.imageName" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "berth.secret" -}}
{{ .Values.existingSecret | default (printf "%s-keys" (include "berth.name" .)) }}
{{- end }}

{{- define "berth.address" -}}
{{ include "berth.name" . }}.{{ .Release.Namespace }}.svc:{{ .Values.service.port }}
{{- end }}

{{- define "berth.usesEtcd" -}}
{{ if or .Values.etcd.bundled .Values.etcd.endpoints }}yes{{ end }}
{{- end }}

{{/* Such an upgrade also passes off this image and `etcd.compact: true`, which were defaults, as the admin's choice. */}}
{{- define "berth.hasStaleEtcdDefaults" -}}
{{ if eq .Values.etcd.image "quay.io/coreos/etcd:v3.5.23" }}yes{{ end }}
{{- end }}

{{- define "berth.etcdImage" -}}
{{ include "berth.hasStaleEtcdDefaults" . | empty | ternary .Values.etcd.image "" | default "quay.io/coreos/etcd:v3.5.33" }}
{{- end }}

{{/* Empty if the controller is to decide. */}}
{{- define "berth.etcdCompact" -}}
{{- $given := .Values.etcd.compact }}
{{- if and (kindIs "bool" $given) (not (and $given (include "berth.hasStaleEtcdDefaults" .))) }}{{ $given }}
{{- else if .Values.etcd.bundled }}true
{{- end }}
{{- end }}

{{/* Takes a list: the root, the component, and its values. */}}
{{- define "berth.serviceAccount" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "berth.name" (first .) }}-{{ index . 1 }}
  labels: {{- include "berth.labels" (initial .) | nindent 4 }}
  annotations: {{- include "berth.texts" ((last .).serviceAccount).annotations | indent 4 }}
{{- end }}

{{/* Takes a list: the chart's own labels, which win, and the component's values. */}}
{{- define "berth.podMetadata" -}}
labels: {{- include "berth.texts" (merge (first . | fromYaml) ((last .).podLabels | default dict)) | indent 2 }}
annotations: {{- include "berth.texts" (last .).podAnnotations | indent 2 }}
{{- end }}

{{/* A sidecar would keep a hook from ending, and an init container from the network. */}}
{{- define "berth.noSidecar" -}}
sidecar.istio.io/inject: "false"
{{- end }}

{{- define "berth.hookMetadata" -}}
{{ include "berth.podMetadata" (list (include "berth.noSidecar" .) (.Values.hooks | default dict)) }}
{{- end }}

{{/* Takes a list: the root, and a daemon's own class. Without one it ranks with the jobs, which could else preempt it. */}}
{{- define "berth.priority" -}}
{{- $class := last . }}
{{- $ofJobs := (first .).Values.jobs.priorityClassName }}
{{- if and (not $class) $ofJobs }}
{{- if gt (int (lookup "scheduling.k8s.io/v1" "PriorityClass" "" $ofJobs).value) 0 }}{{ $class = $ofJobs }}{{ end }}
{{- end }}
{{- with $class }}priorityClassName: {{ quote . }}{{ end }}
{{- end }}

{{/* Gives a list's items, to follow the chart's own. */}}
{{- define "berth.items" -}}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* Service links would set BERTH_PORT. */}}
{{- define "berth.pod" -}}
enableServiceLinks: false
imagePullSecrets: {{ if not .Values.imagePullSecrets }}[]{{ end }}
  {{- range .Values.imagePullSecrets }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}

{{- define "berth.unprivilegedPod" -}}
{{ include "berth.pod" . }}
nodeSelector: {{- include "berth.texts" (merge (dict "kubernetes.io/os" "linux") .Values.controller.nodeSelector) | indent 2 }}
tolerations: {{ toJson .Values.controller.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "berth.unprivileged" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes a list: the root, and the component. */}}
{{- define "berth.spread" -}}
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm:
          topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels: {{- include "berth.selector" . | nindent 14 }}
{{- end }}

{{- define "berth.gpuRuntime" -}}
{{- if and .Values.agent.runtimeClassName (not .Values.agent.simulateGpus) -}}
runtimeClassName: {{ .Values.agent.runtimeClassName | quote }}
{{- end }}
{{- end }}

{{- define "berth.collector" -}}
{{- if .Values.telemetry.endpoint }}
- {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ .Values.telemetry.endpoint | quote }}}
- {name: OTEL_EXPORTER_OTLP_PROTOCOL, value: {{ .Values.telemetry.protocol }}}
{{- end }}
{{- end }}

{{/* Takes a list: the root, and the daemon's own further variables. */}}
{{- define "berth.daemonVariables" -}}
{{- $root := first . -}}
- {name: BERTH_LOG_FORMAT, value: {{ $root.Values.logFormat }}}
{{- include "berth.collector" $root }}
{{- $given := concat $root.Values.telemetry.env (last .) }}
{{- if not (contains "OTEL_METRIC_EXPORT_INTERVAL" (toJson $given)) }}
- {name: OTEL_METRIC_EXPORT_INTERVAL, value: "15000"}
{{- end }}
{{- include "berth.items" $given }}
{{- end }}

{{/* A container that runs `ctl` as the admin. */}}
{{- define "berth.client" -}}
{{ include "berth.image" . }}
{{ include "berth.unprivileged" . }}
resources: {requests: {cpu: 10m, memory: 32Mi}}
env:
  - {name: BERTH_ADDR, value: {{ include "berth.address" . }}}
  - name: BERTH_TOKEN
    valueFrom:
      secretKeyRef: {name: {{ include "berth.secret" . }}, key: admin.token}
{{- end }}
