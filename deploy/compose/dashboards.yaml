apiVersion: 1
providers:
  - {name: Berth, folder: Berth, type: file, options: {path: /etc/berth/dashboards}}
