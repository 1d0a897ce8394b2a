image:
  # There is no public image: build the Dockerfile, and push it where your nodes can pull it.
  repository: berth
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
# Names of Secrets, for Berth's image and for jobs' images.
imagePullSecrets: []

# A Secret with cluster.key, admin.token and join.token. Without one, RELEASE-keys is made once, and never deleted.
existingSecret: ""
# `text` or `json`.
logFormat: text

controller:
  # More than one needs etcd.
  replicas: 1
  # Used without etcd. The claim is kept when the release is uninstalled.
  persistence:
    size: 20Gi
    # Default: the cluster's default class.
    storageClass: ""
    existingClaim: ""
  # Delete logs and outputs after this long, such as 30d. Default: never.
  retain: ""
  # Whether /metrics, which asks for no token, has jobs' own metrics. Default: only while the cluster has no users.
  exportJobMetrics: null
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 2Gi}
  # Further variables, as in a container's `env`. Every flag has one.
  env: []
  # For further files, such as a private CA that SSL_CERT_FILE in `env` names.
  volumes: []
  volumeMounts: []
  serviceAccount:
    # Such as the cloud role that may use the bucket. No job runs under this account.
    annotations: {}
  podAnnotations: {}
  podLabels: {}
  # Default: that of jobs if it is above 0, so that no job preempts Berth itself.
  priorityClassName: ""
  # These two are also for the bundled etcd and the hooks.
  nodeSelector: {}
  tolerations: []

service:
  type: ClusterIP
  port: 7070
  # For NodePort. Default: any.
  nodePort: 0
  # Berth has its own TLS, which a mesh or a balancer must pass through.
  appProtocol: tls
  annotations: {}

# The web page, at which people sign in with their tokens.
web:
  enabled: false
  # The address that people open, such as https://berth.example.org. No other is answered.
  url: ""
  # A Secret of the type kubernetes.io/tls for that address.
  tlsSecret: ""
  # Or, behind an ingress that has the TLS, its Pods' addresses or networks. No others may connect.
  proxies: []
  service:
    type: ClusterIP
    # Default: 443 with tlsSecret, and otherwise 80.
    port: 0
    nodePort: 0
    annotations: {}
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 2Gi}
  podAnnotations: {}
  podLabels: {}

etcd:
  # Runs an etcd for Berth alone, which admits only its controllers.
  bundled: false
  # Default: quay.io/coreos/etcd:v3.5.33.
  image: ""
  replicas: 3
  size: 8Gi
  storageClass: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  podAnnotations: {}
  podLabels: {}
  # Default: the controllers'.
  priorityClassName: ""
  # Or the URLs of your own.
  endpoints: []
  prefix: /berth
  # Compacting drops the history of all of that etcd's users.
  # Default: true for the bundled one. For your own, only if Berth can see that it has no other user.
  compact: null
  # For your own: a Secret with ca.crt, tls.crt and tls.key; and one with username and password.
  tlsSecret: ""
  authSecret: ""

# With etcd, one of these holds logs, outputs and ended jobs.
objectStore:
  # s3://BUCKET/PREFIX, and a Secret of AWS_… variables.
  url: ""
  secret: ""
  # Or a claim that every controller can write to, as user 65532.
  existingClaim: ""

agent:
  # Offers this many simulated GPUs on each node, and no real ones.
  simulateGpus: 0
  # NVIDIA's container runtime, for agents and jobs. Empty if that is the nodes' default. Not used when simulating.
  runtimeClassName: nvidia
  # Claims a node's GPUs from the device plugin while jobs run there.
  claimGpus: true
  # On each node. Default: /var/lib/berth/NAMESPACE/RELEASE.
  dataDir: ""
  # On each node, and at most 24 characters long.
  scratchDir: /var/lib/berth-scratch
  # For probes, on the node's loopback.
  healthPort: 9471
  # For jobs to ask for.
  labels: {}
  resources:
    requests: {cpu: 20m, memory: 64Mi}
  env: []
  # As for the controller.
  volumes: []
  volumeMounts: []
  serviceAccount:
    annotations: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  # Which nodes are Berth's. The agents' tolerations are the jobs' too.
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}

# What every job's Pod gets.
jobs:
  # For a job without `image`. Default: Berth's own, which has only bash and BusyBox.
  image: ""
  pullPolicy: IfNotPresent
  volumes: []
  volumeMounts: []
  env: []
  envFrom: []
  # For a job without `cpus` or `memory`.
  resources: {}
  # Supplementary groups, such as the one that owns a shared volume.
  groups: []
  priorityClassName: ""
  annotations: {}
  labels: {}
  serviceAccount:
    # A cloud role that is given here is every user's.
    annotations: {}

# The Pods that make the keys, cancel jobs before an uninstall, and run `helm test`.
hooks:
  podAnnotations: {}
  podLabels: {}

telemetry:
  # An OTLP collector, such as http://collector.monitoring:4318. Jobs are told of it too.
  endpoint: ""
  # `http/protobuf` or `grpc`.
  protocol: http/protobuf
  # Further OTEL_… variables for the daemons, as in a container's `env`.
  env: []

# These two need the Prometheus Operator, and the labels that your Prometheus selects by.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# ConfigMaps for Grafana's sidecar.
dashboards:
  enabled: false
  labels:
    grafana_dashboard: "1"
