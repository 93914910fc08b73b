"""The command `python -m raypool.encoders.measure`.

It needs only torch and transformers, and no network.
"""
