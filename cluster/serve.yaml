# A server on an existing Ray cluster. Start it with `serve deploy cluster/serve.yaml`.
# See docs/deploy.md.
proxy_location: HeadOnly
http_options:
  # Serve listens on every address by default. Set RAYPOOL_API_KEY before you change this host.
  host: 127.0.0.1
  port: 8000
applications:
  - name: raypool
    import_path: raypool.serve:build_app
    # The path of a config file on the head node. You may write the config's keys here instead.
    args: {config: /opt/raypool/configs/multi-node.yaml}
