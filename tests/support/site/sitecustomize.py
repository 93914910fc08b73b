"""On the path of every process that the tests start."""

import gc
import os

gc.set_threshold(50_000)  # which takes a third off each import of vLLM

if began := os.environ.get("FAULTY_DECODER"):
    import time
    from pathlib import Path

    import av

    from raypool.media.display import Display

    def faulty_open(file, *args, sound_open=av.open, **kwargs):
        """By a file's last bytes."""
        if file.getvalue().endswith(b"hang"):
            Path(began).touch()
            time.sleep(3600)
        if file.getvalue().endswith(b"crash"):
            os.abort()
        return sound_open(file, *args, **kwargs)

    def slow_convert(*args, convert=Display.__call__):
        time.sleep(2 * Path(began).with_name("slow").exists())
        return convert(*args)

    av.open, Display.__call__ = faulty_open, slow_convert

if os.environ.get("RANKS_ON_CPU"):
    # A pool refuses that, as it is a GPU's config on the wrong cluster. vLLM runs it, over Gloo.
    from raypool.supervisor.policy import placement

    def on_cpus(config, *nodes, place=placement._on_cpus):
        one_rank = config.engine.model_copy(update={"args": {}})
        return place(config.model_copy(update={"engine": one_rank}), *nodes)

    placement._on_cpus = on_cpus

if "SIMULATED_GPU_FOLDER" in os.environ:
    from tests.simulated_gpu import hooks

    hooks.install()
