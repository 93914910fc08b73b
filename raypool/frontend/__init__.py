"""The request path. It runs in the caller's process: a Serve replica, a job or a `Pool`."""
