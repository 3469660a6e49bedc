# LocalECB's two scenarios on one cluster:
#
#   serve deploy serve/config.yaml
#
# Every node needs the package, and MLFLOW_TRACKING_URI, LOCALECB_JOURNAL_URL and LOCALECB_API_KEY
# in its environment. An application starts once its scenario has a champion.
proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000
applications:
  - name: menu
    route_prefix: /menu
    import_path: localecb_serve.deploy:build
    args:
      scenario: menu
      set:
        serving.replicas:
          composition: [2, 8]
          semi-ts: [1, 2]
          full-cf: [1, 2]
          full-linucb: [1, 2]
          hyperbandit: [1, 2]
  - name: theme
    route_prefix: /theme
    import_path: localecb_serve.deploy:build
    args:
      scenario: theme
      set:
        serving.fused: true
        serving.replicas.composition: [2, 4]
