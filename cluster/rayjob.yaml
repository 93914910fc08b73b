# One batch job on Kubernetes. It needs KubeRay 1.6 or later. See docs/deploy.md.
# Start it with `kubectl apply -f cluster/rayjob.yaml`.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raypool-batch
spec:
  entrypoint: >-
    raypool batch /opt/raypool/configs/multi-node.yaml
    --input s3://BUCKET/questions.parquet --output s3://BUCKET/answers --max-tokens 256
  backoffLimit: 2  # each retry resumes where the last try stopped
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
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
                resources:
                  limits: {cpu: "32", memory: 192Gi, nvidia.com/gpu: "4"}
