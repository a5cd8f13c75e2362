apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: vllm-qaic
spec:
  supportedModelFormats:
    - name: vllm-qaic
      autoSelect: true
  containers:
    - name: kserve-container
      # Replace this with the name under which you pushed the image.
      image: vllm-qaic:latest
      args:
        - /mnt/models
        - --served-model-name={{.Name}}
      env:
        # A pod with no usable chip must fail, and not simulate one.
        - name: VLLM_QAIC_BACKEND
          value: card
      ports:
        - containerPort: 8080
          protocol: TCP
      # The first start compiles the model.
      startupProbe:
        httpGet: {path: /health, port: 8080}
        periodSeconds: 10
        failureThreshold: 720
      # KServe's default looks only at the port, which stays open when a chip is lost.
      readinessProbe:
        httpGet: {path: /health, port: 8080}
        timeoutSeconds: 30
      livenessProbe:
        httpGet: {path: /health, port: 8080}
        timeoutSeconds: 30
      volumeMounts:
        - {name: shared-memory, mountPath: /dev/shm}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
  volumes:
    # The SDK's runtime wants 2 GB, and a container gets 64 MB.
    - name: shared-memory
      emptyDir: {medium: Memory, sizeLimit: 2Gi}
