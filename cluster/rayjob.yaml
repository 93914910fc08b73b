# kubectl apply -f cluster/rayjob.yaml, with KubeRay 1.6 or later. See docs/deploy.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raypool-batch
spec:
  entrypoint: >-
    raypool batch /opt/raypool/configs/multi-node.yaml
    --input s3://BUCKET/questions.parquet --output s3://BUCKET/answers --max-tokens 256
  backoffLimit: 2  # each try resumes the last
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: ray-head
              image: &image REGISTRY/raypool:0.1.0  # built from cluster/Dockerfile
              envFrom: &secrets [{secretRef: {name: raypool}}]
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
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray-worker
                image: *image
                envFrom: *secrets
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
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray-worker
                image: *image
                envFrom: *secrets
                resources:
                  limits: {cpu: "32", memory: 192Gi, nvidia.com/gpu: "4"}
