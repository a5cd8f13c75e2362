{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "qaic.name" . | quote }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  selector:
    matchLabels: {{- include "qaic.selector" . | nindent 6 }}
  podMetricsEndpoints:
    {{- range .Values.producer.enabled | ternary (list "consumer" "producer") (list "http") }}
    - port: {{ . }}
    {{- end }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "qaic.name" . | quote }}
  labels: {{ toJson .Values.monitoring.labels }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "qaic.name" . }}-dashboard
  labels: {{ merge (dict "grafana_dashboard" "1") .Values.monitoring.labels | toJson }}
data:
  vllm-qaic.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
