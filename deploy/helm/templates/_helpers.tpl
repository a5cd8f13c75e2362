{{/* Short enough for a Job's role and digest to follow. */}}
{{- define "qaic.name" -}}
{{ .Release.Name | trunc 40 | trimSuffix "-" }}
{{- end }}

{{- define "qaic.selector" -}}
app.kubernetes.io/name: vllm-qaic
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: server
{{- end }}

{{/* A list of words. Kubernetes would expand $(NAME) in them, and YAML makes numbers floats. */}}
{{- define "qaic.words" -}}
{{- range . }}
- {{ (kindIs "string" .) | ternary . (int64 . | toString) | replace "$" "$$" | toJson }}
{{- end }}
{{- end }}

{{- define "qaic.items" -}}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* The templates below take a dict of the chart's `root`, and a `role`: server or producer. */}}

{{- define "qaic.engineArgs" -}}
{{- $own := get .root.Values .role }}
{{- $args := list }}
{{- if not (regexMatch `(^| )(--(tensor|pipeline|data)[-_]parallel[-_]size|-[tpd]p)\b|num_devices` (join " " $own.args)) }}
{{- $args = append $args (printf "--tensor-parallel-size=%d" (int $own.chips)) }}
{{- end }}
{{- if and .root.Values.producer.enabled (not (regexMatch "--kv[-_]transfer[-_]config" (join " " $own.args))) }}
{{- $role := eq .role "producer" | ternary "kv_producer" "kv_consumer" }}
{{- $args = append $args (printf "--kv-transfer-config=%s" (dict "kv_connector" "QaicConnector" "kv_role" $role | toJson)) }}
{{- end }}
{{- include "qaic.words" (concat $args $own.args) }}
{{- end }}

{{/* Anything that changes a program gives it a new folder, so the old pods keep theirs. */}}
{{- define "qaic.program" -}}
{{- $values := .root.Values }}
{{- $inputs := list $values.model $values.card $values.image.repository $values.image.tag $values.env (include "qaic.engineArgs" .) -}}
/programs/{{ .role }}-{{ toJson $inputs | sha256sum | trunc 12 }}
{{- end }}

{{- define "qaic.claim" -}}
{{ .Values.compile.volume.existingClaim | default (printf "%s-programs" (include "qaic.name" .)) | quote }}
{{- end }}

{{/* What every container has. */}}
{{- define "qaic.container" -}}
image: {{ printf "%s:%s" .Values.image.repository .Values.image.tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy | quote }}
env:
  {{- /* A pod with no usable chip must fail, and not simulate one. */}}
  {{- range $name, $value := merge (deepCopy .Values.env) (dict "VLLM_QAIC_BACKEND" "card") }}
  - {name: {{ quote $name }}, value: {{ (kindIs "string" $value) | ternary $value (toJson $value) | replace "$" "$$" | toJson }}}
  {{- end }}
{{- with .Values.secretName }}
envFrom:
  - secretRef: {name: {{ quote . }}}
{{- end }}
securityContext:
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* What every pod has. */}}
{{- define "qaic.pod" -}}
# A Service called vllm would set VLLM_PORT.
enableServiceLinks: false
automountServiceAccountToken: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{/* One `vllm serve`. This also takes its `port`, and that port's `portName`. */}}
{{- define "qaic.engine" -}}
{{- $values := .root.Values }}
{{- $own := get $values .role -}}
name: {{ .role }}
{{ include "qaic.container" .root }}
command: [vllm, serve]
args:
  {{- $model := $values.compile.enabled | ternary (include "qaic.program" .) $values.model }}
  {{- $name := printf "--served-model-name=%s" ($values.servedModelName | default $values.model) }}
  {{- include "qaic.words" (list $model $name) | indent 2 }}
  - --host=0.0.0.0
  - --port={{ .port }}
  - --shutdown-timeout={{ int $values.drainSeconds }}
  {{- include "qaic.engineArgs" . | indent 2 }}
  {{- include "qaic.words" $own.serverArgs | indent 2 }}
ports:
  - {name: {{ .portName }}, containerPort: {{ .port }}}
resources: {{ merge (dict "limits" (dict $values.chipResource (int $own.chips))) $own.resources | toJson }}
# Two hours, for a pod that compiles for itself or loads a large program.
startupProbe:
  httpGet: {path: /health, port: {{ .port }}}
  periodSeconds: 5
  timeoutSeconds: 30
  failureThreshold: 1440
{{- range list "readinessProbe" "livenessProbe" }}
{{ . }}:
  httpGet: {path: /health, port: {{ $.port }}}
  timeoutSeconds: 30
{{- end }}
volumeMounts:
  - {name: shared-memory, mountPath: /dev/shm}
  {{- if $values.compile.enabled }}
  - {name: programs, mountPath: /programs, readOnly: true}
  {{- end }}
  {{- include "qaic.items" $values.volumeMounts | indent 2 }}
{{- end }}
