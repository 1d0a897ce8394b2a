{{- $name := include "berth.name" . }}
{{- $component := list . "agent" }}
{{- $dataDir := .Values.agent.dataDir | default (printf "/var/lib/berth/%s/%s" .Release.Namespace .Release.Name) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}-agent
  labels: {{- include "berth.labels" $component | nindent 4 }}
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: 25%}
  selector:
    matchLabels: {{- include "berth.selector" $component | nindent 6 }}
  template:
    metadata: {{- include "berth.podMetadata" (list (include "berth.labels" $component) .Values.agent) | nindent 6 }}
    spec:
      {{- include "berth.pod" . | nindent 6 }}
      {{- include "berth.gpuRuntime" . | nindent 6 }}
      {{- include "berth.priority" (list . .Values.agent.priorityClassName) | nindent 6 }}
      serviceAccountName: {{ $name }}-agent
      # To tell jobs' processes from strangers' and see them end, and to reach jobs' ports.
      hostPID: true
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      nodeSelector: {{- include "berth.texts" (merge (dict "kubernetes.io/os" "linux") .Values.agent.nodeSelector) | indent 8 }}
      tolerations: {{ toJson .Values.agent.tolerations }}
      containers:
        - name: agent
          {{- include "berth.image" . | nindent 10 }}
          command: [ctl, agent]
          # To set power limits, and to keep its GPUs when the node's systemd reloads.
          securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0}
          env:
            - {name: BERTH_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: BERTH_ADVERTISE_HOST, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: BERTH_CONTROLLER, value: {{ include "berth.address" . }}}
            - {name: BERTH_TOKEN_FILE, value: /keys/join.token}
            - {name: BERTH_DATA_DIR, value: {{ quote $dataDir }}}
            - {name: BERTH_LOCK_DIR, value: /node/dev}
            - {name: BERTH_METRICS_LISTEN, value: "127.0.0.1:{{ .Values.agent.healthPort }}"}
            - {name: BERTH_JOB_POD_TEMPLATE, value: {{ $name }}-job}
            - {name: TMPDIR, value: {{ quote .Values.agent.scratchDir }}}
            {{- if .Values.agent.claimGpus }}
            - {name: BERTH_CLAIM_POD_TEMPLATE, value: {{ $name }}-claim}
            {{- end }}
            {{- if .Values.agent.simulateGpus }}
            - {name: BERTH_SIMULATE_GPUS, value: {{ quote .Values.agent.simulateGpus }}}
            {{- else }}
            # It sees every GPU, and asks the device plugin for none.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- end }}
            {{- $labels := list }}
            {{- range $key, $value := .Values.agent.labels }}{{ $labels = append $labels (printf "%s=%v" $key $value) }}{{ end }}
            {{- with $labels }}
            - {name: BERTH_LABEL, value: {{ join "," . | quote }}}
            {{- end }}
            {{- include "berth.daemonVariables" (list . .Values.agent.env) | nindent 12 }}
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: {{ .Values.agent.healthPort }}, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: {{ .Values.agent.healthPort }}, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.agent.resources }}
          volumeMounts:
            # At the node's own paths, which it names in jobs' Pods.
            - {name: data, mountPath: {{ quote $dataDir }}}
            - {name: scratch, mountPath: {{ quote .Values.agent.scratchDir }}}
            - {name: locks, mountPath: /node/dev, readOnly: true}
            - {name: keys, mountPath: /keys, readOnly: true}
            {{- include "berth.items" .Values.agent.volumeMounts | indent 12 }}
      volumes:
        - {name: data, hostPath: {path: {{ quote $dataDir }}, type: DirectoryOrCreate}}
        - {name: scratch, hostPath: {path: {{ quote .Values.agent.scratchDir }}, type: DirectoryOrCreate}}
        - {name: locks, hostPath: {path: /dev}}
        - name: keys
          secret:
            secretName: {{ include "berth.secret" . }}
            defaultMode: 256 # 0400
            items: [{key: join.token, path: join.token}]
        {{- include "berth.items" .Values.agent.volumes | indent 8 }}
