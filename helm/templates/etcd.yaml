{{- if .Values.etcd.bundled }}
{{- $name := printf "%s-etcd" (include "berth.name" .) }}
{{- $component := list . "etcd" }}
{{- $domain := printf "%s.%s.svc" $name .Release.Namespace }}
{{- $hosts := list }}
{{- $peers := list }}
{{- range until (int .Values.etcd.replicas) }}
{{- $hosts = append $hosts (printf "%s-%d.%s" $name . $domain) }}
{{- $peers = append $peers (printf "%s-%d=https://%s:2380" $name . (last $hosts)) }}
{{- end }}
{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace $name }}
{{- if ne (join "," $peers) (dig "metadata" "annotations" "berth/members" "" .) }}
{{- fail "the bundled etcd's members are fixed at its first start: keep etcd.replicas as it was" }}
{{- end }}
{{- end }}
# Whoever can write to etcd can run jobs, so it wants a certificate from every caller.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "berth.labels" $component | nindent 4 }}
data:
  {{- with lookup "v1" "Secret" .Release.Namespace $name }}
  {{- toYaml .data | nindent 2 }}
  {{- else }}
  {{- $authority := genCA $name 36500 }}
  {{- $certificate := genSignedCert $name nil $hosts 36500 $authority }}
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "berth.labels" $component | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "berth.selector" $component | nindent 4 }}
  ports:
    - {name: client, port: 2379, appProtocol: tls}
    - {name: peer, port: 2380, appProtocol: tls}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "berth.labels" $component | nindent 4 }}
  annotations:
    berth/members: {{ join "," $peers | quote }}
spec:
  serviceName: {{ $name }}
  replicas: {{ .Values.etcd.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "berth.selector" $component | nindent 6 }}
  template:
    {{- $labels := list (include "berth.selector" $component) (include "berth.noSidecar" .) | join "\n" }}
    metadata: {{- include "berth.podMetadata" (list $labels .Values.etcd) | nindent 6 }}
    spec:
      {{- include "berth.unprivilegedPod" . | nindent 6 }}
      {{- include "berth.spread" $component | nindent 6 }}
      {{- include "berth.priority" (list . (.Values.etcd.priorityClassName | default .Values.controller.priorityClassName)) | nindent 6 }}
      automountServiceAccountToken: false
      initContainers:
        # It finds out whether this member starts a new cluster, or must rejoin one after the loss of its volume.
        - name: join
          {{- include "berth.image" . | nindent 10 }}
          {{- include "berth.unprivileged" . | nindent 10 }}
          env:
            - {name: MEMBER, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          command:
            - ctl
            - hook
            - join-etcd
            - /config/etcd.json
            - |
              {{- $tls := dict "client-cert-auth" true "trusted-ca-file" "/tls/ca.crt" "cert-file" "/tls/tls.crt" "key-file" "/tls/tls.key" }}
              {
                "name": "$(MEMBER)",
                "data-dir": "/data/etcd",
                "listen-client-urls": "https://0.0.0.0:2379",
                "listen-peer-urls": "https://0.0.0.0:2380",
                "listen-metrics-urls": "http://0.0.0.0:2381",
                "advertise-client-urls": "https://$(MEMBER).{{ $domain }}:2379",
                "initial-advertise-peer-urls": "https://$(MEMBER).{{ $domain }}:2380",
                "initial-cluster": {{ join "," $peers | quote }},
                "client-transport-security": {{ toJson $tls }},
                "peer-transport-security": {{ toJson $tls }}
              }
          resources: {{ toJson .Values.etcd.resources }}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: config, mountPath: /config}
      containers:
        - name: etcd
          image: {{ include "berth.etcdImage" . | quote }}
          imagePullPolicy: IfNotPresent
          {{- include "berth.unprivileged" . | nindent 10 }}
          command: [etcd, --config-file=/config/etcd.json]
          readinessProbe: {httpGet: {path: /health, port: 2381}, periodSeconds: 2, timeoutSeconds: 5}
          resources: {{ toJson .Values.etcd.resources }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: config, mountPath: /config, readOnly: true}
      volumes:
        - {name: config, emptyDir: {}}
        - {name: tls, secret: {secretName: {{ $name }}, defaultMode: 288}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.etcd.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.etcd.size }}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "berth.labels" $component | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "berth.selector" $component | nindent 6 }}
{{- end }}
