# Three replicas over one volume of models. It needs the claim `models`, the secret `tensord` and
# an image built from the Containerfile: see docs/deploy.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensord
spec:
  replicas: 3
  selector:
    matchLabels: {app.kubernetes.io/name: tensord}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tensord}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would be TENSORD_* variables, which are settings
      terminationGracePeriodSeconds: 75 # preStop, --shutdown-timeout and a margin
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      # Replicas on one node would share one page cache.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: tensord}
      containers:
        - name: tensord
          image: tensord
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - /models
            - --listen=0.0.0.0:8470
            - --token-file=/run/secrets/tensord/token
            - --etag=portable
            - --shutdown-timeout=60
          ports:
            - {name: http, containerPort: 8470}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # SIGTERM refuses new clients, so first let the Service stop sending them.
            preStop:
              exec: {command: [sleep, "5"]}
          # No memory limit, because it would also cap the page cache that holds the models.
          resources:
            requests: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: token, mountPath: /run/secrets/tensord, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: token
          secret: {secretName: tensord}
---
apiVersion: v1
kind: Service
metadata:
  name: tensord
spec:
  selector: {app.kubernetes.io/name: tensord}
  ports:
    - {name: http, port: 8470, targetPort: http}
---
# Resolves to every ready replica, for a proxy that hashes on the model.
apiVersion: v1
kind: Service
metadata:
  name: tensord-replicas
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: tensord}
  ports:
    - {name: http, port: 8470, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tensord
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: tensord}
