"""`python -m edge_pulse` is the `edge-pulse` command."""

import sys

from edge_pulse.cli.main import main

sys.exit(main())
