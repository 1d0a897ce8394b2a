receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317"}
      http: {endpoint: "0.0.0.0:4318"}

exporters:
  otlphttp/prometheus: {endpoint: "http://prometheus:9090/api/v1/otlp"}
  otlphttp/jaeger: {endpoint: "http://jaeger:4318"}
  debug: {verbosity: normal}

service:
  pipelines:
    metrics: {receivers: [otlp], exporters: [otlphttp/prometheus]}
    traces: {receivers: [otlp], exporters: [otlphttp/jaeger]}
    logs: {receivers: [otlp], exporters: [debug]}
