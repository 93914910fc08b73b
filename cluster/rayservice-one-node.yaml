# A server on one Kubernetes node of 8 GPUs. It needs KubeRay 1.6 or later. See docs/deploy.md.
# Start it with `kubectl apply -f cluster/rayservice-one-node.yaml`.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: raypool
spec:
  upgradeStrategy: {type: None}  # a second cluster beside this one would need 8 more GPUs
  serveConfigV2: |
    proxy_location: HeadOnly
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: raypool
        import_path: raypool.serve:build_app
        args:  # written out here, so that applying a change takes effect
          model: Qwen/Qwen3-VL-8B-Instruct
          encoder: {replicas: 1, gpus: 1}
          engine: {replicas: 7, args: {max_model_len: 32768}}
          preprocessor: {replicas: 8}
          server: {replicas: 4}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          nodeSelector: {nvidia.com/gpu.product: ENGINE_GPU}  # or your cloud's GPU label
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          serviceAccountName: raypool
          volumes:  # the node keeps the downloaded weights after a pod ends
            - {name: weights, hostPath: {path: /var/cache/raypool, type: DirectoryOrCreate}}
          containers:
            - name: ray-head
              image: REGISTRY/raypool:0.2.0  # built from cluster/Dockerfile
              envFrom: [{secretRef: {name: raypool}}]
              volumeMounts: [{name: weights, mountPath: /root/.cache}]
              resources:
                limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
