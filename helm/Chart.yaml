apiVersion: v2
name: berth
description: Runs GPU jobs and measurement sweeps
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.26.0-0"
icon: data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 8 8'%3E%3Cpath d='M1 1h2v4h2V1h2v6H1z'/%3E%3C/svg%3E
