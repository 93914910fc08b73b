"""The request path, which runs in each listener, Serve replica, batch worker and `Pool`."""
