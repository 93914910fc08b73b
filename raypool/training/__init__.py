"""Weight updates, pauses, sleep and LoRA adapters, as the supervisor carries them out.

A trainer's call (`api.py`) changes the desired state (`state.py`, `weights.py`). The pure function
in `plan.py` compares that state with what each actor has, and `reconciler.py` runs its actions.
"""
