apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [server.yaml]
configMapGenerator:
  - name: prometheus
    files: [prometheus.yaml, alerts.yaml]
  # Grafana's sidecar loads the dashboards that have this label.
  - name: dashboard
    files: [dashboard.json]
    options:
      labels: {grafana_dashboard: "1"}
