import json
from functools import partialmethod

from edge_pulse_sims.processes import EDGE_PULSE, Child


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


class Command(Child):
    """An `edge-pulse` process, whose standard output must hold nothing but events."""

    def __init__(self, arguments, folder, python_options=(), **options):
        command = [EDGE_PULSE[0], *python_options, *EDGE_PULSE[1:], *arguments]
        log = folder / f"{arguments[0]}.err"
        super().__init__(command, log, output=log.with_suffix(".out"), **options)

    stop = partialmethod(Child.stop, grace_s=60)

    @property
    def stdout(self):
        return self.output.read_text()

    @property
    def stderr(self):
        return self.log.read_text()

    def event_in(self, line):
        return json.loads(line, parse_constant=_refuse_constant)

    def wait_for_exit(self):
        return self.process.wait(60)
