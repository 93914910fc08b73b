"""Weight updates, pauses, sleep and LoRA adapters, as the supervisor carries them out."""
