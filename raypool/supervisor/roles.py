"""The kinds of actor in a pool, and how the supervisor treats each kind."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from raypool.config import Config, RoleConfig
from raypool.encoders.actor import Encoder
from raypool.encoders.preprocessor import Preprocessor
from raypool.engine.actor import Engine
from raypool.router.actor import RouterActor
from raypool.runtime.actor import Actor
from raypool.runtime.environment import tower_env


@dataclass(frozen=True, eq=False)
class Role:
    """One kind of actor."""

    name: str
    actor_class: type[Actor] | None
    """`None` for listeners, whose class comes from the command that serves HTTP."""
    section: Callable[[Config], RoleConfig | None] = lambda _: None
    """The part of the config that selects its nodes. A role without one runs on the head node."""
    env: Callable[[], Mapping[str, str]] = dict
    """The environment variables that the role needs in addition to `actor_env`."""
    may_be_forked: Callable[[Config], bool] = lambda _: True
    """Whether its process may come from the fork server, which has already imported vLLM."""
    reads_model: bool = False
    is_trained: bool = False
    """Whether a new actor gets no requests until the reconciler has brought it up to date."""
    is_vital: bool = True
    """Whether the pool is unhealthy while no actor of this role serves."""
    silence_grace_s: float | None = None
    """How long after a missed answer to replace the actor, if sooner than
    `recovery.stuck_after_s`."""


ROUTER = Role("router", RouterActor, may_be_forked=lambda _: False)  # it never imports vLLM
PREPROCESSOR = Role("preprocessor", Preprocessor, lambda c: c.preprocessor, reads_model=True)
ENCODER = Role(
    "encoder",
    Encoder,
    lambda config: config.encoder,
    env=tower_env,
    # In a user's own tower, NumPy would keep the fork server's single thread.
    may_be_forked=lambda config: config.encoder.is_builtin,
    reads_model=True,
    is_trained=True,
)
ENGINE = Role("engine", Engine, lambda config: config.engine, reads_model=True, is_trained=True)
# The kernel still gives a frozen listener its share of connections, so it is replaced sooner.
LISTENER = Role("listener", None, is_vital=False, silence_grace_s=20)
ROLES = (ROUTER, PREPROCESSOR, ENCODER, ENGINE, LISTENER)
