"""What `edge-pulse history` says of a fleet's releases."""

import io
import json
from contextlib import redirect_stdout

from edge_pulse.cli.main import main


def last_source(fleet):
    """The trainer, step and run of the newest release."""
    with redirect_stdout(io.StringIO()) as printed:
        assert main(["history", "--json", f"--fleet={fleet}"]) == 0
    source = json.loads(printed.getvalue())["releases"][0]["provenance"]
    return source["trainer"], source["step"], source["run"]
