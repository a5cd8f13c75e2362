apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: smollm2
  annotations:
    # Without Knative: it refuses supplementalGroups by default, and cannot scale on a gauge.
    serving.kserve.io/deploymentMode: Standard
    serving.kserve.io/autoscalerClass: keda
    # For use with Knative. It is above the longest that the runtime's start-up probe may take.
    serving.knative.dev/progress-deadline: 9000s
    prometheus.io/scrape: "true"
    prometheus.io/path: /metrics
    prometheus.io/port: "8080"
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 4
    autoScaling:
      metrics:
        - type: External
          external:
            metric:
              backend: prometheus
              # Replace this with the address of your Prometheus.
              serverAddress: http://prometheus.monitoring.svc:9090
              # In percent, as some releases of KServe cut the target to a whole number.
              query: 100 * sum(qaic:slot_usage_perc{pod=~"smollm2-predictor-.*"})
            # KEDA divides the sum among the pods.
            target: {type: Value, value: "75"}
    securityContext:
      # Replace this with the id of the nodes' group `qaic`, which is the image's QAIC_GID too.
      supplementalGroups: [1001]
    model:
      modelFormat:
        name: vllm-qaic
      runtime: vllm-qaic
      storageUri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
      args:
        - --quantization=mxfp6
        - --kv-cache-dtype=mxint8
      resources:
        # The name under which the vendor's device plugin offers its chips. An Ultra has four.
        requests: {cpu: "4", memory: 16Gi, qualcomm.com/qaic: "1"}
        limits: {cpu: "4", memory: 16Gi, qualcomm.com/qaic: "1"}
