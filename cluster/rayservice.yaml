# kubectl apply -f cluster/rayservice.yaml, with KubeRay 1.6 or later. See docs/deploy.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: raypool
spec:
  serveConfigV2: |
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
        spec:
          containers:
            - name: ray-head
              image: &image REGISTRY/raypool:0.1.0  # built from cluster/Dockerfile
              envFrom: &secrets [{secretRef: {name: raypool}}]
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
