apiVersion: v1
kind: Service
metadata:
  name: {{ include "gateway.name" . }}
  labels: {{- include "gateway.labels" . | nindent 4 }}
spec:
  selector: {{- include "gateway.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: http}
