{{- if .Values.router.enabled -}}
{{- $router := list . "router" -}}
{{- $name := printf "%s-router" (include "beamwright.name" .) | quote -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "beamwright.metadata" $router | nindent 2 }}
spec:
  # Routers do not share what they know of each replica's prefixes.
  replicas: 1
  # It is ready only once a replica is.
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  selector:
    matchLabels:
      {{- include "beamwright.selector" $router | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "beamwright.selector" $router | nindent 8 }}
    spec:
      {{- include "beamwright.podSecurity" . | nindent 6 }}
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: {{ add .Values.shutdownDelaySeconds .Values.drainSeconds }}
      containers:
        - name: router
          {{- include "beamwright.image" (list . .Values.router.image) | nindent 10 }}
          {{- include "beamwright.containerSecurity" . | nindent 10 }}
          # No --api-key: the router would add it to requests that came without one.
          args:
            - {{ print "--host=" (ternary "[::]" .Values.host (eq .Values.host "::")) | quote }}
            - --port=9000
            - {{ include "beamwright.argument" (print "--policy=" .Values.router.policy) }}
            - --service-discovery
            - --service-discovery-port=9000
            - {{ print "--service-discovery-namespace=" .Release.Namespace | quote }}
            - --selector
            {{- range $label, $value := include "beamwright.selector" (list . "server") | fromYaml }}
            - {{ printf "%s=%s" $label $value | quote }}
            {{- end }}
            - --worker-startup-check-interval=1
            - --health-check-interval-secs=1
            {{- range .Values.router.extraArgs }}
            - {{ include "beamwright.argument" . }}
            {{- end }}
          ports:
            - {name: openai, containerPort: 9000}
          readinessProbe:
            httpGet: {port: openai, path: /readiness}
            periodSeconds: 5
          livenessProbe:
            httpGet: {port: openai, path: /liveness}
            failureThreshold: 6
          # It closes its port on SIGTERM, before the Service has dropped it.
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ int .Values.shutdownDelaySeconds | quote }}]
          resources: {{ toJson .Values.router.resources }}
---
# Always inside the cluster: the router's routes that add and remove replicas have no key.
apiVersion: v1
kind: Service
metadata:
  {{- include "beamwright.metadata" $router | nindent 2 }}
spec:
  selector:
    {{- include "beamwright.selector" $router | nindent 4 }}
  ports:
    - {name: openai, port: 9000, targetPort: openai}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "beamwright.metadata" $router | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "beamwright.metadata" $router | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "beamwright.metadata" $router | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
{{- end }}
