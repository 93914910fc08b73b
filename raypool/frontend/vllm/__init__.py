"""vLLM's API layer over a pool. It runs in each front end.

vLLM's routers and handlers run as they are. They reach the pool through two objects: the renderer
(`renderer.py`) and the engine client (`client.py`).
"""
