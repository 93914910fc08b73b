# A server on several Kubernetes nodes. It needs KubeRay 1.6 or later. See docs/deploy.md.
# Start it with `kubectl apply -f cluster/rayservice.yaml`.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: raypool
spec:
  serveConfigV2: |
    proxy_location: HeadOnly
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: raypool
        import_path: raypool.serve:build_app
        args: {config: /opt/raypool/configs/multi-node.yaml}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        metadata: {labels: {app: raypool-api}}
        spec:
          # To use s3:// or gs://, bind this service account to a cloud role.
          # KubeRay adds the autoscaler's rights to the account.
          serviceAccountName: raypool
          volumes: &volumes  # the node keeps the downloaded weights after a pod ends
            - {name: weights, hostPath: {path: /var/cache/raypool, type: DirectoryOrCreate}}
          containers:
            - name: ray-head
              image: &image REGISTRY/raypool:0.2.0  # built from cluster/Dockerfile
              envFrom: &secrets [{secretRef: {name: raypool}}]
              volumeMounts: &mounts [{name: weights, mountPath: /root/.cache}]
              resources:
                limits: {cpu: "8", memory: 32Gi}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
    workerGroupSpecs:
      - groupName: encoders
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        labels: {raypool/role: encoder}
        rayStartParams: {}
        template:
          spec:
            nodeSelector: {nvidia.com/gpu.product: ENCODER_GPU}  # or your cloud's GPU label
            serviceAccountName: raypool
            volumes: *volumes
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray-worker
                image: *image
                envFrom: *secrets
                volumeMounts: *mounts
                # KubeRay's default probe needs a Serve proxy, which only the head node has.
                readinessProbe: &raylet
                  httpGet: {path: /api/local_raylet_healthz, port: 52365}
                  timeoutSeconds: 5
                resources:
                  limits: {cpu: "12", memory: 48Gi, nvidia.com/gpu: "1"}
      - groupName: engines
        replicas: 2
        minReplicas: 2
        maxReplicas: 4
        labels: {raypool/role: engine}
        rayStartParams: {}
        template:
          spec:
            nodeSelector: {nvidia.com/gpu.product: ENGINE_GPU}  # or your cloud's GPU label
            serviceAccountName: raypool
            volumes: *volumes
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray-worker
                image: *image
                envFrom: *secrets
                volumeMounts: *mounts
                readinessProbe: *raylet
                resources:
                  limits: {cpu: "32", memory: 192Gi, nvidia.com/gpu: "4"}
---
# Use this service. KubeRay's own raypool-serve-svc would also send requests to the workers,
# which have no Serve proxy.
apiVersion: v1
kind: Service
metadata:
  name: raypool-api
spec:
  selector: {app: raypool-api, ray.io/serve: "true"}
  ports: [{name: http, port: 8000}]
