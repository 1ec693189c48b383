# Prometheus finds the agents through the controller. Put its address in `url`, and beside this file:
#   levada-token   from `levada token create --role metrics`
#   levada-ca.pem  `ca.pem` from the controller's data folder
global:
  evaluation_interval: 15s

rule_files:
  - levada-alerts.yml

scrape_configs:
  - job_name: levada
    authorization: {type: Bearer, credentials_file: levada-token}
    tls_config: {ca_file: levada-ca.pem}
    http_sd_configs:
      - url: https://10.0.0.1:7401/v1/prometheus/targets
        refresh_interval: 5s
        authorization: {type: Bearer, credentials_file: levada-token}
        tls_config: {ca_file: levada-ca.pem}
