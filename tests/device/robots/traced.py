"""Robots for `--robot traced:FACTORY`. They append each call to a file in $TRACE_FOLDER."""

import atexit
import json
import os
import resource
import signal
import time
from pathlib import Path

from edge_pulse_device import Outcome

FOLDER = Path(os.environ["TRACE_FOLDER"])


class Traced:
    """An episode lasts until the test creates the file `end_episode`."""

    def __init__(self, robot):
        self.observation_size = robot.observation_size
        self.action_size = robot.action_size
        self.control_period_s = robot.control_period_s
        self.identity = getattr(robot, "identity", None)
        self.joint_names = getattr(robot, "joint_names", None)
        self._robot = robot
        self._trace = (FOLDER / "calls.jsonl").open("a", buffering=1)

    def note(self, call, **fields):
        self._trace.write(json.dumps({"call": call, **fields}) + "\n")

    def reset(self, seed):
        self.note("reset", seed=seed)
        self._robot.reset(seed)

    def observe(self):
        # With `spike` the sensors read 1e38, which makes a touchy policy overflow.
        if (FOLDER / "spike").exists():
            return [1e38] * self.observation_size
        return self._robot.observe()

    def step(self, action):
        self.note("step", observation=list(self.observe()), action=action.tolist())
        reward, _ = self._robot.step(action)
        done = (FOLDER / "end_episode").exists()
        if done:
            (FOLDER / "end_episode").unlink()
        return Outcome(reward, done)

    def hold(self):
        self.note("hold")

    def close(self):
        self.note("close")
        self._robot.close()


class Still:
    """HalfCheetah's sizes, without a simulator."""

    observation_size, action_size, control_period_s = 17, 6, 0.01
    joint_names = ("a", "b", "c", "d", "e", "f")

    def reset(self, seed):
        print("a driver that chatters on standard output")

    def observe(self):
        return [0.5] * 17

    def step(self, action):
        return Outcome(float("nan"))

    def close(self):
        pass


def cheetah():
    from edge_pulse_sims.gym_robot import make_robot

    return Traced(make_robot("HalfCheetah-v5"))


def still():
    return Traced(Still())


def tidy():
    robot = still()
    atexit.register(robot.note, "exit")
    return robot


def slow_to_load():
    from edge_pulse_device import driver

    def slowly(*arguments, prepare=driver.prepare_policy):
        time.sleep(0.5)
        return prepare(*arguments)

    driver.LOAD_TIMEOUT_S, driver.prepare_policy = 0.1, slowly
    return still()


def overheating():
    class Overheating(Still):
        def step(self, action):
            raise RuntimeError("motor 3 is too hot")

    return Traced(Overheating())


def hanging():
    class Hanging(Still):
        def step(self, action):
            time.sleep(600)

    return Traced(Hanging())


def unholdable():
    class Unholdable(Traced):
        def hold(self):
            super().hold()
            raise OSError("the bus is down")

    return Unholdable(Still())


def fragile():
    """Actions of 9 make it unhealthy, 8 crash its driver, and 7 crash the policy's runtime.

    With 6 the runtime hangs, with 5 it hangs while loading, with 4 it is killed, and with 3 it is
    killed as the kernel counts a kill for memory, in the file `vmstat` beside the trace folder.
    """
    from edge_pulse_device import driver, kill_record
    from edge_pulse_device.mlp import MlpPolicy

    driver.LOAD_TIMEOUT_S = 3.0
    kill_record.VMSTAT, kill_record.BOOT_ID = FOLDER.parent / "vmstat", FOLDER.parent / "boot"
    if not kill_record.BOOT_ID.exists():
        kill_record.BOOT_ID.write_text("first")

    def crash():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.raise_signal(signal.SIGSEGV)

    def crashing(policy, observation, call=MlpPolicy.__call__):
        action = call(policy, observation)
        if action[0] == 7 and observation[0]:  # the trial on zeros passes
            crash()
        if action[0] == 5 or (action[0] == 6 and observation[0]):
            time.sleep(600)
        if action[0] in (3, 4) and observation[0]:
            if action[0] == 3:
                kill_record.VMSTAT.write_text("oom_kill 1\n")
            signal.raise_signal(signal.SIGKILL)
        return action

    class Fragile(Traced):
        last = 0

        def step(self, action):
            self.last = action[0]
            if self.last == 8:
                crash()
            return super().step(action)

        def reset(self, seed):
            self.last = 0
            super().reset(seed)

        def health(self):
            return "tilted" if self.last == 9 else None

    MlpPolicy.__call__ = crashing
    return Fragile(Still())
