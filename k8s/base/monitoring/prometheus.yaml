global:
  scrape_interval: 10s
rule_files: [alerts.yaml]
scrape_configs:
  # Any replica gives the whole service's counts. Its own requests carry its `replica` label.
  - job_name: localecb
    authorization: {credentials_file: key}
    static_configs:
      - targets: [localecb-serve-svc:8000]
        labels: {scenario: menu, __metrics_path__: /menu/metrics}
      - targets: [localecb-serve-svc:8000]
        labels: {scenario: theme, __metrics_path__: /theme/metrics}
  - job_name: ray
    authorization: {credentials_file: token}
    dns_sd_configs:
      - {names: [ray-nodes], type: A, port: 8080}
