apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: smollm2
spec:
  predictor:
    securityContext:
      # Replace this with the id of the nodes' group `qaic`.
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
        # The name under which the vendor's device plugin offers its cards.
        requests: {cpu: "4", memory: 16Gi, qualcomm.com/qaic: "1"}
        limits: {cpu: "4", memory: 16Gi, qualcomm.com/qaic: "1"}
