{{- $name := include "berth.name" . }}
{{- $component := list . "controller" }}
{{- $usesEtcd := include "berth.usesEtcd" . }}
{{- $etcdTls := .Values.etcd.bundled | ternary (printf "%s-etcd" $name) .Values.etcd.tlsSecret }}
{{ include "berth.serviceAccount" (list . "controller" .Values.controller) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-controller
  labels: {{- include "berth.labels" $component | nindent 4 }}
  annotations:
    berth/store: {{ empty $usesEtcd | ternary "embedded" "etcd" }}
spec:
  replicas: {{ .Values.controller.replicas }}
  strategy:
    type: {{ empty $usesEtcd | ternary "Recreate" "RollingUpdate" }}
  selector:
    matchLabels: {{- include "berth.selector" $component | nindent 6 }}
  template:
    metadata: {{- include "berth.podMetadata" (list (include "berth.labels" $component) .Values.controller) | nindent 6 }}
    spec:
      {{- include "berth.unprivilegedPod" . | nindent 6 }}
      {{- include "berth.spread" $component | nindent 6 }}
      {{- include "berth.priority" (list . .Values.controller.priorityClassName) | nindent 6 }}
      serviceAccountName: {{ $name }}-controller
      automountServiceAccountToken: false
      containers:
        - name: controller
          {{- include "berth.image" . | nindent 10 }}
          {{- include "berth.unprivileged" . | nindent 10 }}
          command: [ctl, controller]
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: BERTH_LISTEN, value: "0.0.0.0:7070"}
            - {name: BERTH_ADVERTISE, value: "$(POD_IP):7070"}
            - {name: BERTH_METRICS_LISTEN, value: "0.0.0.0:9470"}
            - {name: BERTH_DATA_DIR, value: /data/berth}
            - {name: BERTH_KEY_FILE, value: /keys/cluster.key}
            {{- with .Values.controller.retain }}
            - {name: BERTH_RETAIN, value: {{ quote . }}}
            {{- end }}
            {{- if kindIs "bool" .Values.controller.exportJobMetrics }}
            - {name: BERTH_EXPORT_JOB_METRICS, value: {{ quote .Values.controller.exportJobMetrics }}}
            {{- end }}
            {{- if or .Values.objectStore.url .Values.objectStore.existingClaim }}
            - {name: BERTH_OBJECT_STORE, value: {{ .Values.objectStore.url | default "/objects/berth" | quote }}}
            {{- end }}
            {{- if $usesEtcd }}
            {{- $endpoints := .Values.etcd.endpoints }}
            {{- if .Values.etcd.bundled }}
            {{- range $member := until (int .Values.etcd.replicas) }}
            {{- $endpoints = append $endpoints (printf "https://%s-etcd-%d.%s-etcd.%s.svc:2379" $name $member $name $.Release.Namespace) }}
            {{- end }}
            {{- end }}
            - {name: BERTH_ETCD, value: {{ join "," $endpoints | quote }}}
            - {name: BERTH_ETCD_PREFIX, value: {{ .Values.etcd.prefix | quote }}}
            {{- with include "berth.etcdCompact" . }}
            - {name: BERTH_ETCD_COMPACT, value: {{ quote . }}}
            {{- end }}
            {{- end }}
            {{- if $etcdTls }}
            - {name: BERTH_ETCD_CACERT, value: /etcd/ca.crt}
            - {name: BERTH_ETCD_CERT, value: /etcd/tls.crt}
            - {name: BERTH_ETCD_KEY, value: /etcd/tls.key}
            {{- end }}
            {{- with .Values.etcd.authSecret }}
            - {name: BERTH_ETCD_USER, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: username}}}
            - {name: BERTH_ETCD_PASSWORD, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: password}}}
            {{- end }}
            {{- include "berth.daemonVariables" (list . .Values.controller.env) | nindent 12 }}
          {{- with .Values.objectStore.secret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: metrics, containerPort: 9470}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5, failureThreshold: 6}
          resources: {{ toJson .Values.controller.resources }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: keys, mountPath: /keys, readOnly: true}
            {{- if .Values.objectStore.existingClaim }}
            - {name: objects, mountPath: /objects}
            {{- end }}
            {{- if $etcdTls }}
            - {name: etcd, mountPath: /etcd, readOnly: true}
            {{- end }}
            {{- include "berth.items" .Values.controller.volumeMounts | indent 12 }}
      volumes:
        - name: data
          {{- if $usesEtcd }}
          emptyDir: {}
          {{- else }}
          persistentVolumeClaim: {claimName: {{ .Values.controller.persistence.existingClaim | default (printf "%s-data" $name) }}}
          {{- end }}
        - name: keys
          secret:
            secretName: {{ include "berth.secret" . }}
            defaultMode: 288 # 0440
            items: [{key: cluster.key, path: cluster.key}]
        {{- with .Values.objectStore.existingClaim }}
        - {name: objects, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
        {{- with $etcdTls }}
        - {name: etcd, secret: {secretName: {{ quote . }}, defaultMode: 288}}
        {{- end }}
        {{- include "berth.items" .Values.controller.volumes | indent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "berth.labels" $component | nindent 4 }}
  annotations: {{- include "berth.texts" .Values.service.annotations | indent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "berth.selector" $component | nindent 4 }}
  ports:
    - name: grpc
      port: {{ .Values.service.port }}
      targetPort: grpc
      {{- with dig "appProtocol" "tls" .Values.service }}
      appProtocol: {{ quote . }}
      {{- end }}
      {{- if and .Values.service.nodePort (ne .Values.service.type "ClusterIP") }}
      nodePort: {{ .Values.service.nodePort }}
      {{- end }}
---
# Apart from the other, which may be open to the world.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-metrics
  labels: {{- include "berth.labels" (list . "metrics") | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "berth.selector" $component | nindent 4 }}
  ports:
    - {name: metrics, port: 9470, targetPort: metrics, appProtocol: http}
---
# It lets a single controller go, since jobs outlive it.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-controller
  labels: {{- include "berth.labels" $component | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "berth.selector" $component | nindent 6 }}
{{- if not (or $usesEtcd .Values.controller.persistence.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}-data
  labels: {{- include "berth.labels" $component | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.controller.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.controller.persistence.size }}}
{{- end }}
