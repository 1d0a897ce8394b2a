{{- $web := .Values.web | default dict }}
{{- if $web.enabled }}
{{- $name := include "berth.name" . }}
{{- $component := list . "web" }}
{{- $service := $web.service | default dict }}
{{- if not (regexMatch "^https://[^/]+/?$" ($web.url | default "")) }}
{{- fail "set web.url to the address that people open, such as https://berth.example.org, with no path" }}
{{- end }}
{{- if eq (empty $web.tlsSecret) (empty $web.proxies) }}
{{- fail "tokens mustn't travel unencrypted: set either web.tlsSecret, or web.proxies for an ingress that has the TLS" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-web
  labels: {{- include "berth.labels" $component | nindent 4 }}
spec:
  # Sessions are in its memory.
  replicas: 1
  selector:
    matchLabels: {{- include "berth.selector" $component | nindent 6 }}
  template:
    metadata: {{- include "berth.podMetadata" (list (include "berth.labels" $component) $web) | nindent 6 }}
    spec:
      {{- include "berth.unprivilegedPod" . | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: web
          {{- include "berth.image" . | nindent 10 }}
          {{- include "berth.unprivileged" . | nindent 10 }}
          command: [ctl, web, --listen, "0.0.0.0:8443", --url, {{ quote $web.url }}]
          {{- if $web.tlsSecret }}
          args: [--tls-cert, /tls/tls.crt, --tls-key, /tls/tls.key]
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
          {{- else }}
          args: [--proxy, {{ join "," $web.proxies | quote }}]
          {{- end }}
          # It has no token of its own, and so can do only what those who sign in can.
          env:
            - {name: BERTH_ADDR, value: {{ include "berth.address" . }}}
          ports:
            - {name: web, containerPort: 8443}
          readinessProbe: {tcpSocket: {port: web}, periodSeconds: 2}
          resources: {{ toJson ($web.resources | default dict) }}
      {{- with $web.tlsSecret }}
      volumes:
        - {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 288}}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-web
  labels: {{- include "berth.labels" $component | nindent 4 }}
  annotations: {{- include "berth.texts" $service.annotations | indent 4 }}
spec:
  type: {{ $service.type | default "ClusterIP" }}
  selector: {{- include "berth.selector" $component | nindent 4 }}
  ports:
    - name: web
      port: {{ $service.port | default (empty $web.tlsSecret | ternary 80 443) }}
      targetPort: web
      appProtocol: {{ empty $web.tlsSecret | ternary "http" "https" }}
      {{- if and $service.nodePort (ne ($service.type | default "ClusterIP") "ClusterIP") }}
      nodePort: {{ $service.nodePort }}
      {{- end }}
{{- end }}
