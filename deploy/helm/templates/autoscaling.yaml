{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- $name := include "qaic.name" $ }}
{{- $pods := printf `{namespace=%q, pod=~"%s-[^-]+-[^-]+"}` $.Release.Namespace $name }}
{{- $share := eq .metric "slots" | ternary (print "qaic:slot_usage_perc" $pods) (printf "rate(qaic:device_busy_seconds_total%s[2m])" $pods) }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ quote $name }}
spec:
  scaleTargetRef: {name: {{ quote $name }}}
  # With no pod there would be no metric to scale up on.
  minReplicaCount: {{ max 1 $.Values.replicas }}
  maxReplicaCount: {{ max .maxReplicas $.Values.replicas }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ quote .prometheusAddress }}
        # A pod counts as its fuller role. KEDA divides the sum among the pods.
        query: {{ printf "100 * sum(max by (pod) (avg by (pod, instance) (%s)))" $share | quote }}
        threshold: {{ int .targetPercent | quote }}
{{- end }}
{{- end }}
