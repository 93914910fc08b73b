"""The actors that do the work: preprocessors, encoders and engines."""
