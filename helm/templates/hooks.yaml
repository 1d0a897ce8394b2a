{{- $name := include "berth.name" . }}
{{- $labels := include "berth.labels" (list . "hook") }}
{{- if not .Values.existingSecret }}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $first := merge (dict "helm.sh/hook-weight" "-1") $hook }}
# The keys belong to the stored data and not to the release, so Helm neither replaces nor deletes them.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}-keys
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson $hook }}
spec:
  backoffLimit: 2
  template:
    metadata: {{- include "berth.hookMetadata" . | nindent 6 }}
    spec:
      {{- include "berth.unprivilegedPod" . | nindent 6 }}
      serviceAccountName: {{ $name }}-keys
      restartPolicy: Never
      containers:
        - name: keys
          {{- include "berth.image" . | nindent 10 }}
          {{- include "berth.unprivileged" . | nindent 10 }}
          command: [ctl, hook, create-secret, {{ include "berth.secret" . }}]
          resources: {requests: {cpu: 10m, memory: 32Mi}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-keys
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson $first }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-keys
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson $first }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-keys
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson $first }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-keys}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-keys, namespace: {{ quote .Release.Namespace }}}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}-cancel-jobs
  labels: {{- $labels | nindent 4 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    metadata: {{- include "berth.hookMetadata" . | nindent 6 }}
    spec:
      {{- include "berth.unprivilegedPod" . | nindent 6 }}
      automountServiceAccountToken: false
      restartPolicy: Never
      containers:
        - name: cancel-jobs
          {{- include "berth.client" . | nindent 10 }}
          command: [ctl, hook, cancel-jobs]
