# serve deploy cluster/serve.yaml. See docs/deploy.md.
proxy_location: HeadOnly
http_options:
  # Serve's own default is every address. Before you widen this, set RAYPOOL_API_KEY.
  host: 127.0.0.1
  port: 8000
applications:
  - name: raypool
    import_path: raypool.serve:build_app
    # A file on the head node. The config's own keys may stand here instead.
    args: {config: /opt/raypool/configs/multi-node.yaml}
