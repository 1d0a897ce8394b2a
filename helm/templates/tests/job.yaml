{{- $metadata := include "berth.hookMetadata" . | fromYaml }}
# It takes no GPU, so that it needn't wait in a busy cluster's queue.
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "berth.name" . }}-test
  labels: {{ merge (include "berth.labels" (list . "test") | fromYaml) $metadata.labels | toJson }}
  annotations: {{ merge (dict "helm.sh/hook" "test") ($metadata.annotations | default dict) | toJson }}
spec:
  {{- include "berth.unprivilegedPod" . | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: test
      {{- include "berth.client" . | nindent 6 }}
      command:
        - sh
        - -ec
        - |
          ctl nodes
          ctl submit --follow --name helm-test --gpus 0 --timeout 1m --run 'echo "ran in the Pod $BERTH_POD on $BERTH_NODE"'
