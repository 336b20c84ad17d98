apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "gateway.name" . }}
  labels: {{- include "gateway.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "gateway.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gateway.labels" . | nindent 8 }}
      annotations:
        checksum/restart: {{ include "gateway.restartChecksum" . | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      # Ten seconds are for storing the last events and stopping children.
      terminationGracePeriodSeconds: {{ add .Values.shutdown.delaySeconds .Values.shutdown.drainSeconds 10 }}
      # The pause container then reaps what stdio servers leave behind.
      shareProcessNamespace: true
      enableServiceLinks: false
      automountServiceAccountToken: false
      serviceAccountName: {{ .Values.serviceAccountName | quote }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "gateway.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: "{{ required "set image.repository" .Values.image.repository }}:{{ required "set image.tag" .Values.image.tag }}"
          args: [serve, --config, /etc/gateway/gateway.yaml]
          env: {{ toJson .Values.env }}
          ports:
            - {name: http, containerPort: 3000}
          # A migration of the store comes before the first answer.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          # Not /ready: a restart does nothing for a store that is down, and would lose the events that wait for it.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ .Values.shutdown.delaySeconds | quote }}]
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # Whole folders, since a file that is mounted by subPath is never updated.
          volumeMounts:
            - {name: config, mountPath: /etc/gateway, readOnly: true}
            - {name: secrets, mountPath: /etc/gateway-secrets, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: home, mountPath: /var/lib/gateway}
      volumes:
        - name: config
          configMap:
            name: {{ include "gateway.name" . }}
        - name: secrets
          secret:
            secretName: {{ .Values.secretName | quote }}
            defaultMode: 288 # 0440
        - name: tmp
          emptyDir:
            sizeLimit: {{ .Values.scratchSize }}
        - name: home
          emptyDir:
            sizeLimit: {{ .Values.scratchSize }}
