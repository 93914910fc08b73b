"""The request path, which runs in each listener, gateway, Serve replica and `Pool`."""
