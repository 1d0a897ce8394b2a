{{/* The mistakes that values.schema.json can't put into words. It makes nothing. */}}
{{- $usesEtcd := include "berth.usesEtcd" . }}
{{- $store := .Values.objectStore }}
{{- if and (gt (int .Values.controller.replicas) 1) (not $usesEtcd) }}
  {{- fail (printf "controller.replicas is %d, but replicas elect their leader through etcd: set etcd.bundled=true or etcd.endpoints, or keep one replica" (int .Values.controller.replicas)) }}
{{- end }}
{{- if and .Values.etcd.bundled (or .Values.etcd.endpoints .Values.etcd.tlsSecret .Values.etcd.authSecret) }}
  {{- fail "etcd.endpoints, etcd.tlsSecret and etcd.authSecret are for an etcd of your own: leave them out, or set etcd.bundled=false" }}
{{- end }}
{{- if and $usesEtcd (not (or $store.url $store.existingClaim)) }}
  {{- fail "with etcd, the controllers keep logs and ended jobs in a store that they share: set objectStore.url to s3://BUCKET/PREFIX, or objectStore.existingClaim to a ReadWriteMany claim" }}
{{- end }}
{{- if and $store.url $store.existingClaim }}
  {{- fail "there is one object store: set objectStore.url or objectStore.existingClaim, not both" }}
{{- end }}
{{- if contains ":" (base .Values.image.repository) }}
  {{- fail "image.repository ends in a tag: put that in image.tag" }}
{{- end }}
{{- range $part, $values := pick .Values "agent" "controller" "jobs" }}
  {{- $volumes := list }}
  {{- range $values.volumes }}{{ $volumes = append $volumes .name }}{{ end }}
  {{- range $values.volumeMounts }}
    {{- if not (has .name $volumes) }}
      {{- fail (printf "%s.volumeMounts names the volume `%v`, which isn't in %s.volumes: add it there" $part .name $part) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if and (or .Values.serviceMonitor.enabled .Values.prometheusRule.enabled) (lookup "v1" "Namespace" "" "default") (not (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1")) }}
  {{- fail "serviceMonitor and prometheusRule need the Prometheus Operator, which this cluster lacks: install it, or scrape port 9470 of the controllers yourself" }}
{{- end }}
{{- with lookup "apps/v1" "Deployment" .Release.Namespace (printf "%s-controller" (include "berth.name" .)) }}
  {{- if ne (dig "metadata" "annotations" "berth/store" "" .) (empty $usesEtcd | ternary "embedded" "etcd") }}
    {{- fail "this would change the store, and start the controllers on an empty one: keep the etcd values as they were, or move with `ctl backup` and `ctl restore` as docs/kubernetes.md says" }}
  {{- end }}
{{- end }}
