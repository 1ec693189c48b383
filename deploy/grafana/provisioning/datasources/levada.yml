apiVersion: 1
datasources:
  - name: Levada's Prometheus
    uid: levada-prometheus
    type: prometheus
    access: proxy
    url: http://localhost:9090
    jsonData:
      timeInterval: 2s
