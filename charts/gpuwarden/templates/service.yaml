# The Service is headless: each pod serves its own node's values, so there is nothing to balance.
apiVersion: v1
kind: Service
metadata:
  {{- include "gpuwarden.metadata" (dict "top" .) | nindent 2 }}
spec:
  clusterIP: None
  # An agent without a driver is not ready, but Prometheus must still scrape it.
  publishNotReadyAddresses: true
  selector:
    {{- include "gpuwarden.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ int .Values.port }}, targetPort: metrics}
