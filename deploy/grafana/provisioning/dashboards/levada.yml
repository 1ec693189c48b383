apiVersion: 1
providers:
  - name: levada
    type: file
    options:
      path: /var/lib/grafana/dashboards/levada
