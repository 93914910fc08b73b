"""The backend contract, the built-in backends, and what runs them."""
