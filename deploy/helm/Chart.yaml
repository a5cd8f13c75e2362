apiVersion: v2
name: vllm-qaic
description: Serves one model on Qualcomm Cloud AI 100 cards. No cluster has run this chart.
version: 0.2.0
appVersion: 0.2.0
# For sidecar containers.
kubeVersion: ">=1.29.0-0"
