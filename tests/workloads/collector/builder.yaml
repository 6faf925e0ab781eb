# For the OpenTelemetry collector's builder: a collector that takes OTLP and passes it on.
dist:
  name: otelcol
  output_path: .
receivers:
  - gomod: go.opentelemetry.io/collector/receiver/otlpreceiver v0.166.0
exporters:
  - gomod: go.opentelemetry.io/collector/exporter/otlphttpexporter v0.166.0
