"""The transfers that are yet to be made, and who waits for each.

Making one can take seconds. So the state machine only says which Job is next, and its caller runs
that on another thread.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from edge_pulse.errors import EdgePulseError, out_of_memory
from edge_pulse.protocol.publisher.plan import Releases
from edge_pulse.protocol.publisher.roster import MAX_DEVICES
from edge_pulse.protocol.publisher.transfers import Encoded, Request

MAX_ORDERS = MAX_DEVICES  # of each urgency

Make = Callable[[Releases, Request], Encoded | None]


class Urgency(IntEnum):
    PUSH = 0
    ASKED = 1  # a device's link is idle
    AHEAD = 2  # a device is about to ask
    RECONSIDERED = 3  # a device that is still fetching would take something cheaper


class Order(NamedTuple):
    request: Request
    then: Callable[[float], object]  # called with the time, once the Job is over


class Job:
    def __init__(self, now: float, request: Request, make: Make) -> None:
        self.began_at, self.request, self._make = now, request, make
        self.result: Encoded | None = None
        self.error: EdgePulseError | None = None
        self.is_done = False

    def run(self, releases: Releases) -> None:
        """Any thread may call this, with a `releases` of its own. Then `poll` the Sender."""
        try:
            self.result = self._make(releases, self.request)
        except MemoryError:
            self.error = out_of_memory(f"encode version {self.request.version} for a device")
        except EdgePulseError as error:
            self.error = type(error)(str(error))  # its traceback would keep whole releases alive
        finally:
            self.is_done = True


class Jobs:
    """One runs at a time. A device has one order of each urgency, and its latest counts."""

    def __init__(self, make: Make) -> None:
        self._make = make
        self._orders = {urgency: OrderedDict[str, Order]() for urgency in Urgency}
        self._took_s = deque([0.0], maxlen=8)
        self.current: Job | None = None

    def __len__(self) -> int:
        return max(map(len, self._orders.values()))

    @property
    def slowest_s(self) -> float:
        """Of the last few."""
        return max(self._took_s)

    def is_slower_than(self, now: float, seconds: float) -> bool:
        """Whether the running Job is, or the last one was and others wait."""
        running_s = now - self.current.began_at if self.current else 0
        return max(running_s, self._took_s[-1] if self else 0) >= seconds

    def order(self, urgency: Urgency, name: str, order: Order) -> None:
        orders = self._orders[urgency]
        if name in orders or len(orders) < MAX_ORDERS:
            orders[name] = order

    def cancel(self, name: str, urgency: Urgency) -> None:
        self._orders[urgency].pop(name, None)

    def running_for(self, name: str) -> Request | None:
        """What is being made by an order of this device."""
        if job := self.current:
            for orders in self._orders.values():
                if name in orders and orders[name].request == job.request:
                    return job.request
        return None

    def start_next(self, now: float) -> None:
        if self.current is None:
            orders = (order for each in self._orders.values() for order in each.values())
            if first := next(orders, None):
                self.current = Job(now, first.request, self._make)

    def take_done(self, now: float) -> tuple[Job, list[Order]] | None:
        job = self.current
        if job is None or not job.is_done:
            return None
        self._took_s.append(now - job.began_at)
        self.current, filled = None, []
        for orders in self._orders.values():
            names = [name for name, order in orders.items() if order.request == job.request]
            filled += [orders.pop(name) for name in names]
        return job, filled
