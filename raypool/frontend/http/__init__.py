"""The HTTP application, and the listener actor that serves it under `raypool serve`."""
