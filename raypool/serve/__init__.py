"""The HTTP front end, as a Ray Serve application."""
