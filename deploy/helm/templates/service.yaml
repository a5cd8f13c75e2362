apiVersion: v1
kind: Service
metadata:
  name: {{ include "qaic.name" . | quote }}
spec:
  type: {{ quote .Values.service.type }}
  selector: {{- include "qaic.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
