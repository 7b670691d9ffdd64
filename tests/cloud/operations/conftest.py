import shlex

import pytest

from edge_pulse.bundle.release import pack
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.cli.main import main
from edge_pulse.codec import TensorSet
from support.models import model


@pytest.fixture
def command(fleet, capsys):
    """Run a command on the fleet, and return what it printed."""

    def run(line, exit_code=0):
        capsys.readouterr()
        try:
            code = main([*shlex.split(line), "--fleet", str(fleet)])
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        assert code == exit_code, out + err
        return err if exit_code else out

    return run


@pytest.fixture
def store(fleet):
    """Add releases to the catalogue, with nothing sending them."""

    def add(*seeds, channel="default", who="trainer"):
        with Catalogue.open(fleet) as catalogue:
            releases = Channel(catalogue, channel).releases
            for seed in seeds:
                content = TensorSet.copy_of(pack(model(100, seed), {}, {}))
                releases.add(lambda _, content=content: content, who)

    return add
