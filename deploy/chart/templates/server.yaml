{{- include "beamwright.check" . -}}
{{- $server := list . "server" -}}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.tlsSecret) -}}
{{- $resources := deepCopy (.Values.resources | default dict) -}}
{{- with .Values.gpuResource -}}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict . (int $.Values.tensorParallelSize))) -}}
{{- end -}}
{{- $scraped := dict "prometheus.io/scrape" "true" "prometheus.io/port" "8002" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "beamwright.metadata" $server | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  # Ten minutes more, to find a node and pull the image.
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  strategy:
    rollingUpdate: {{ toJson .Values.rollingUpdate }}
  selector:
    matchLabels:
      {{- include "beamwright.selector" $server | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "beamwright.selector" $server | nindent 8 }}
      # With a PodMonitor as well, each pod could be counted twice.
      annotations: {{ mergeOverwrite (ternary dict $scraped .Values.podMonitor.enabled) .Values.podAnnotations | toJson }}
    spec:
      {{- include "beamwright.podSecurity" . | nindent 6 }}
      automountServiceAccountToken: false
      # Ten seconds more, to cancel what is left and exit.
      terminationGracePeriodSeconds: {{ add .Values.shutdownDelaySeconds .Values.drainSeconds 10 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      containers:
        - name: server
          {{- include "beamwright.image" (list . .Values.image) | nindent 10 }}
          {{- include "beamwright.containerSecurity" . | nindent 10 }}
          args:
            - {{ include "beamwright.argument" (print "--model=" .Values.model) }}
            - {{ print "--host=" .Values.host | quote }}
            - --tensor-parallel-size={{ int .Values.tensorParallelSize }}
            - --shutdown-delay-seconds={{ int .Values.shutdownDelaySeconds }}
            - --drain-seconds={{ int .Values.drainSeconds }}
            {{- if not .Values.gpuResource }}
            - --device=cpu
            {{- end }}
            {{- if .Values.tlsSecret }}
            - --ssl-certfile=/tls/tls.crt
            - --ssl-keyfile=/tls/tls.key
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ include "beamwright.argument" . }}
            {{- end }}
          env:
            - name: BEAMWRIGHT_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.keySecret }}, key: api-key}
            - name: BEAMWRIGHT_TRITON_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.keySecret }}, key: triton-api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.keySecret }}, key: hf-token, optional: true}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
            - {name: openai, containerPort: 9000}
          startupProbe:
            httpGet: {port: openai, path: /health, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add .Values.startupSeconds 4) 5 }}
          readinessProbe:
            httpGet: {port: openai, path: /health, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # For a frozen Triton. A dead process or a hung step ends the container by itself.
          # This is the one port that stays open through the drain.
          livenessProbe:
            httpGet: {port: metrics, path: /metrics}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: scratch, mountPath: /tmp}
            - {name: cache, mountPath: /cache}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ quote .Values.sharedMemory }}}
        - name: scratch
          emptyDir: {}
        - name: cache
          {{- if .Values.cacheClaim }}
          persistentVolumeClaim: {claimName: {{ quote .Values.cacheClaim }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- with .Values.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
---
# Prometheus calls the pods themselves, so the metrics port is left out.
apiVersion: v1
kind: Service
metadata:
  {{- include "beamwright.metadata" $server | nindent 2 }}
spec:
  type: {{ quote .Values.serviceType }}
  selector:
    {{- include "beamwright.selector" $server | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc}
    - {name: openai, port: 9000, targetPort: openai}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "beamwright.metadata" $server | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "beamwright.selector" $server | nindent 6 }}
