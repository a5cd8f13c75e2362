{{- $server := dict "root" . "role" "server" }}
{{- $producer := dict "root" . "role" "producer" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "qaic.name" . | quote }}
  labels: {{- include "qaic.selector" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  # The compiler may take 12 hours.
  progressDeadlineSeconds: 54000
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ toJson .Values.rollingUpdate }}
  selector:
    matchLabels: {{- include "qaic.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "qaic.selector" . | nindent 8 }}
    spec:
      {{- include "qaic.pod" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      securityContext:
        supplementalGroups: [{{ int .Values.qaicGroupId }}]
      # Beside the drain: the pause before it, and each engine's release of its chips.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 35 }}
      initContainers:
        {{- if .Values.compile.enabled }}
        - name: wait-for-programs
          {{- include "qaic.container" . | nindent 10 }}
          # A program's folder appears whole.
          command:
            - sh
            - -c
            - for own; do until [ -d "$own" ]; do echo "No $own yet. See the Job's log."; sleep 15; done; done
            - wait
          args:
            - {{ include "qaic.program" $server }}
            {{- if .Values.producer.enabled }}
            - {{ include "qaic.program" $producer }}
            {{- end }}
          volumeMounts:
            - {name: programs, mountPath: /programs, readOnly: true}
        {{- end }}
        {{- if .Values.producer.enabled }}
        # As sidecars, the two stop only after the router has drained.
        - restartPolicy: Always
          {{- include "qaic.engine" (merge (dict "port" 8200 "portName" "consumer") $server) | nindent 10 }}
        - restartPolicy: Always
          {{- include "qaic.engine" (merge (dict "port" 8100 "portName" "producer") $producer) | nindent 10 }}
        {{- end }}
      containers:
        # The pause lets the Service drop the pod before the pod refuses requests.
        - lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          {{- if .Values.producer.enabled }}
          name: router
          {{- include "qaic.container" . | nindent 10 }}
          command: [vllm-qaic, route]
          args:
            - --prefill=http://127.0.0.1:8100
            - --decode=http://127.0.0.1:8200
            - --host=0.0.0.0
            - --port=8080
            - --shutdown-timeout={{ int .Values.drainSeconds }}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          readinessProbe:
            httpGet: {path: /health, port: 8080}
            timeoutSeconds: 30
          {{- else }}
          {{- include "qaic.engine" (merge (dict "port" 8080 "portName" "http") $server) | nindent 10 }}
          {{- end }}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ quote .Values.sharedMemory }}}
        {{- if .Values.compile.enabled }}
        - name: programs
          persistentVolumeClaim: {claimName: {{ include "qaic.claim" . }}, readOnly: true}
        {{- end }}
        {{- include "qaic.items" .Values.volumes | indent 8 }}
