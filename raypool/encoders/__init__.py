"""The backend contract, the built-in backends, and the actors that run them."""
