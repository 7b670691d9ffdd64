"""What the agent needs from a robot."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import Self

from edge_pulse import Release

Vector = NDArray[np.float32]


class _Pair(NamedTuple):
    reward: float
    done: bool


class Outcome(_Pair):
    """The result of one step. A robot with no rewards and no episodes returns `Outcome()`.

    `fell` says that the robot failed at its task. It is no item, so `reward, done = outcome` works.
    """

    fell: bool = False

    def __new__(cls, reward: float = 0.0, done: bool = False, fell: bool = False) -> Self:
        outcome = super().__new__(cls, reward, done)
        outcome.fell = fell
        return outcome


class Robot(Protocol):
    """Hardware or a simulator. The agent calls it from one thread, and does all the pacing.

    Reading and acting are separate calls, so that an action follows from sensor values of its own
    tick and not from those of the tick before.

    A robot may also have `identity`, a name such as "go2", and `joint_names`, in the order of its
    actions. A release that states others is then rejected. It may have `health()`, which is called
    after every step and reset, and returns None or what is wrong, in words.

    To take gains, scales or a layout from each release, it has `settings_for(release)`, the one
    call that comes from another thread, and `use_settings(settings)`, which gets that answer as
    the weights switch. It may have `episode_fields()`, which returns numbers for the episode event.
    """

    @property
    def observation_size(self) -> int: ...

    @property
    def action_size(self) -> int: ...

    @property
    def control_period_s(self) -> float: ...

    def reset(self, seed: int | None, /) -> None:
        """Get ready for an episode, taking as long as that needs. Only the first gets a seed."""

    def observe(self) -> ArrayLike:
        """Read the sensors: `observation_size` numbers."""

    def step(self, action: Vector, /) -> Outcome:
        """Apply `action_size` finite numbers, and return without waiting for the next tick."""

    def hold(self) -> None:
        """Stay safe without a policy. Called on every idle tick, and before `close`."""

    def close(self) -> None:
        """Release the hardware. Nothing is called after this."""


@dataclass(frozen=True)
class Settings:
    """What a robot's `settings_for` made of one release, and its sizes and period under it."""

    own: object
    observation_size: int
    action_size: int
    control_period_s: float


class CheckedRobot(Robot, Protocol):
    """A robot whose optional methods are filled in."""

    def health(self) -> str | None: ...

    def settings_for(self, release: Release) -> Settings | None:
        """None if the robot takes nothing from releases."""

    def use_settings(self, settings: Settings) -> None: ...

    def episode_fields(self) -> dict[str, float]: ...
