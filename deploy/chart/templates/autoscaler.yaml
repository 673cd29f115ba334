{{- if .Values.autoscaling.enabled -}}
{{- $scaling := .Values.autoscaling -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "beamwright.metadata" (list . "server") | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "beamwright.name" . | quote }}
  minReplicas: {{ int $scaling.minReplicas }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric:
          name: nv_trt_llm_request_metrics
          selector: {matchLabels: {request_type: waiting}}
        target: {type: AverageValue, averageValue: {{ int $scaling.waitingPerReplica | quote }}}
    - type: Pods
      pods:
        metric:
          name: nv_trt_llm_request_metrics
          selector: {matchLabels: {request_type: active}}
        target: {type: AverageValue, averageValue: {{ int $scaling.activePerReplica | quote }}}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: {{ int $scaling.scaleDownDelaySeconds }}
      policies:
        - {type: Pods, value: 1, periodSeconds: 60}
{{- end }}
