{{- define "qaic.job" -}}
{{- $values := .root.Values -}}
backoffLimit: 2
template:
  spec:
    {{- include "qaic.pod" .root | nindent 4 }}
    restartPolicy: Never
    securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
    containers:
      # It needs the SDK, and no chip.
      - name: compile
        {{- include "qaic.container" .root | nindent 8 }}
        command: [sh, -c, '[ -d "$0" ] || exec vllm-qaic compile "$@" -o "$0"']
        args:
          {{- include "qaic.words" (list (include "qaic.program" .) $values.model "--card" $values.card) | indent 10 }}
          {{- include "qaic.engineArgs" . | indent 10 }}
        resources: {{ toJson $values.compile.resources }}
        volumeMounts:
          - {name: programs, mountPath: /programs}
          {{- include "qaic.items" $values.volumeMounts | indent 10 }}
    volumes:
      - name: programs
        persistentVolumeClaim: {claimName: {{ include "qaic.claim" .root }}}
      {{- include "qaic.items" $values.volumes | indent 6 }}
{{- end }}

{{- if .Values.compile.enabled }}
{{- range $role := .Values.producer.enabled | ternary (list "server" "producer") (list "server") }}
{{- $spec := include "qaic.job" (dict "root" $ "role" $role) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be changed, so another spec gets another name.
  name: {{ include "qaic.name" $ }}-{{ $role }}-{{ sha256sum $spec | trunc 8 }}
spec: {{- $spec | nindent 2 }}
{{- end }}
{{- with .Values.compile.volume }}
{{- if not .existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "qaic.claim" $ }}
  annotations:
    # A program may have taken hours.
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ quote .accessMode }}]
  {{- with .storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .size }}}
{{- end }}
{{- end }}
{{- end }}
