{{- $name := include "berth.name" . }}
{{- $jobs := .Values.jobs }}
{{ include "berth.serviceAccount" (list . "job" $jobs) }}
---
# The agent reads this for each task, and adds its image, GPUs, limits, account and directories.
apiVersion: v1
kind: PodTemplate
metadata:
  name: {{ $name }}-job
  labels: {{- include "berth.labels" (list . "job") | nindent 4 }}
template:
  metadata:
    labels: {{- include "berth.texts" (merge (include "berth.selector" (list . "job") | fromYaml) ($jobs.labels | default dict)) | indent 6 }}
    annotations: {{- include "berth.texts" (merge (dict) $jobs.annotations (dict "cluster-autoscaler.kubernetes.io/safe-to-evict" "false")) | indent 6 }}
  spec:
    {{- include "berth.pod" . | nindent 4 }}
    {{- include "berth.gpuRuntime" . | nindent 4 }}
    serviceAccountName: {{ $name }}-job
    automountServiceAccountToken: false
    dnsPolicy: ClusterFirstWithHostNet
    tolerations:
      {{- range .Values.agent.tolerations }}
      - {{ toJson . }}
      {{- end }}
      # A node that is out of contact keeps its jobs.
      - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute}
      - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute}
    {{- with $jobs.priorityClassName }}
    priorityClassName: {{ quote . }}
    {{- end }}
    securityContext:
      seccompProfile: {type: RuntimeDefault}
      supplementalGroups: {{ toJson $jobs.groups }}
    containers:
      - name: job
        image: {{ $jobs.image | default (include "berth.imageName" .) | quote }}
        imagePullPolicy: {{ $jobs.pullPolicy }}
        env:
          - {name: BERTH_POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          {{- include "berth.collector" . | indent 10 }}
          {{- range $jobs.env }}
          - {{ toJson . }}
          {{- end }}
        envFrom: {{ toJson $jobs.envFrom }}
        resources: {{ toJson $jobs.resources }}
        volumeMounts: {{ toJson (prepend $jobs.volumeMounts (dict "name" "shared-memory" "mountPath" "/dev/shm")) }}
    # NCCL needs gigabytes of shared memory, and the default is 64 MiB.
    volumes: {{ toJson (prepend $jobs.volumes (dict "name" "shared-memory" "emptyDir" (dict "medium" "Memory"))) }}
{{- if .Values.agent.claimGpus }}
---
# It does nothing but hold a node's GPUs in Kubernetes's books. The agent repeats the container for each.
apiVersion: v1
kind: PodTemplate
metadata:
  name: {{ $name }}-claim
  labels: {{- include "berth.labels" (list . "claim") | nindent 4 }}
template:
  metadata:
    labels: {{- include "berth.selector" (list . "claim") | nindent 6 }}
      {{- include "berth.noSidecar" . | nindent 6 }}
  spec:
    {{- include "berth.pod" . | nindent 4 }}
    automountServiceAccountToken: false
    priorityClassName: {{ $name }}-claim.{{ .Release.Namespace }}
    terminationGracePeriodSeconds: 0
    tolerations: [{operator: Exists}]
    securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
    containers:
      - name: claim
        {{- include "berth.image" . | nindent 8 }}
        {{- include "berth.unprivileged" . | nindent 8 }}
        command: [sleep, "2147483647"]
        resources: {requests: {cpu: 1m, memory: 2Mi}}
---
# No Pod may take the GPUs from a claim, and a claim takes them from none.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ $name }}-claim.{{ .Release.Namespace }}
  labels: {{- include "berth.labels" (list . "claim") | nindent 4 }}
value: 1000000000
preemptionPolicy: Never
{{- end }}
