# Berth with four simulated GPUs, a collector, Prometheus, Jaeger and Grafana. See docs/observability.md.
# Every port is open to this machine alone, since Grafana asks for no login here.
version: "3.8"

x-berth: &berth
  image: ${BERTH_IMAGE:-berth:0.1.0}
  init: true
  restart: unless-stopped
  environment:
    OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4318
    OTEL_METRIC_EXPORT_INTERVAL: "10000"

services:
  controller:
    <<: *berth
    build: ..
    command: controller --listen 0.0.0.0:7070 --advertise controller:7070 --data-dir /var/lib/berth/data --metrics-listen 0.0.0.0:9470
    volumes: [controller:/var/lib/berth]
    ports: ["127.0.0.1:${BERTH_COMPOSE_PORT:-7070}:7070"]
    healthcheck:
      test: [CMD, wget, -q, -O-, "http://127.0.0.1:9470/readyz"]
      interval: 2s
      retries: 30

  # Jobs run in this container, and end with it.
  agent:
    <<: *berth
    pull_policy: never
    user: "0:0"
    command: agent --name simulated --simulate-gpus 4 --controller controller:7070 --token-file /controller/data/join.token --data-dir /var/lib/berth/data
    volumes: [agent:/var/lib/berth, controller:/controller:ro]
    depends_on:
      controller: {condition: service_healthy}

  collector:
    image: otel/opentelemetry-collector:0.111.0
    volumes: [./compose/collector.yaml:/etc/otelcol/config.yaml:ro]
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]

  prometheus:
    image: prom/prometheus:v3.5.0
    command: --config.file=/etc/prometheus/prometheus.yml --storage.tsdb.path=/prometheus --web.enable-otlp-receiver
    volumes:
      - prometheus:/prometheus
      - ./compose/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    ports: ["127.0.0.1:9090:9090"]

  jaeger:
    image: jaegertracing/all-in-one:1.60
    ports: ["127.0.0.1:16686:16686"]

  grafana:
    image: grafana/grafana:11.3.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/berth/dashboards/cluster.json
    volumes:
      - ./compose/datasources.yaml:/etc/grafana/provisioning/datasources/berth.yaml:ro
      - ./compose/dashboards.yaml:/etc/grafana/provisioning/dashboards/berth.yaml:ro
      - ../helm/dashboards:/etc/berth/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  controller:
  agent:
  prometheus:
