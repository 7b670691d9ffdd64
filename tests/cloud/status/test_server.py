import http.client
import json
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from edge_pulse.cli.main import main
from edge_pulse_cloud.dashboard import metrics, server
from edge_pulse_cloud.dashboard.address import Address
from edge_pulse_cloud.status.view import FleetView
from support.reporting import enroll_quickly, report, reports_of, totals_of
from support.waiting import wait_until


def ask(url, path, method="GET", **headers):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode(), response.headers


def test_only_gets_of_known_paths_under_known_names_are_answered(dashboard):
    url = dashboard.url
    status, _, headers = ask(url, "/")
    assert status == 200
    assert headers["Content-Security-Policy"].startswith("default-src 'none'")
    assert ask(url, "/status.json", "POST")[0] == 501
    for path in ("/../server.py", "/fleet.json", "/events.json?device=nobody", "/events.json"):
        assert ask(url, path)[0] == 404
    for host in ("localhost:1", "LOCALHOST.", "[::1]:9883"):
        assert ask(url, "/status.json", Host=host)[0] == 200
    for host in ("other.example", "127.0.0.1.example", "a.example@localhost", "[", ""):
        assert ask(url, "/status.json", Host=host)[0] == 421


def test_metrics_parse_and_their_series_are_bounded(
    fleet, enroll, publish, dashboard, monkeypatch, served
):
    monkeypatch.setattr(metrics, "MAX_DEVICES_WITH_SERIES", 2)
    names = ['a"} 1\\n,é', "b", "c"]
    enroll_quickly(fleet, enroll, names)
    releases = publish(1, 2, 3)
    served()
    with reports_of(fleet) as reports:
        for name, release in zip(names, releases, strict=True):
            report(
                reports,
                name,
                release,
                episode_totals=(totals_of(release, [10, 20]),),
                bytes_received=4,
            )

    samples = {
        (sample.name.removeprefix("edge_pulse_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(ask(dashboard.url, "/metrics")[1])
        for sample in family.samples
    }
    assert samples["devices", "default", "online"] == 3
    assert samples["devices_behind", "default"] == 2
    assert samples["received_bytes", "default"] == 12
    assert samples["release_return_mean", "default", "channel"] == 15
    assert [key[2] for key in samples if key[0] == "device_version"] == names[:2]
    assert samples["devices_without_series", "default"] == 1


def test_viewers_share_one_reading(enroll, dashboard, monkeypatch):
    monkeypatch.setattr("edge_pulse_cloud.dashboard.feed.LEAST_AGE_S", 3600)
    first = ask(dashboard.url, "/status.json")[1]
    enroll("a")
    assert ask(dashboard.url, "/status.json")[1] == first


def test_a_damaged_folder_is_an_error_without_paths_until_it_is_mended(fleet, dashboard):
    (fleet / "reports.sqlite").write_bytes(b"not a database" * 100)
    status, text, _ = ask(dashboard.url, "/metrics")
    assert (status, str(fleet) in text) == (503, False)
    (fleet / "reports.sqlite").unlink()
    wait_until(lambda: ask(dashboard.url, "/metrics")[0] == 200)


def test_idle_connections_are_limited_and_cut(dashboard, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 2)
    monkeypatch.setattr(server, "CONNECTION_S", 3600)
    address = "127.0.0.1", urlsplit(dashboard.url).port
    with ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(3)]
        assert idle[2].recv(1) == b""
        monkeypatch.setattr(server, "CONNECTION_S", 0)
        assert idle[0].recv(1) == idle[1].recv(1) == b""
    monkeypatch.setattr(server, "CONNECTION_S", 3600)

    def is_answered():
        with suppress(ConnectionError):
            return ask(dashboard.url, "/")[0] == 200

    wait_until(is_answered)


def test_a_taken_port_is_replaced_only_if_it_was_the_default(fleet, no_broker, monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as other:
        taken = Address(*other.getsockname())
        monkeypatch.setattr(server, "DEFAULT_ADDRESS", taken)
        with server.Dashboard(FleetView(fleet)) as dashboard:
            assert urlsplit(dashboard.url).port != taken.port
            assert ask(dashboard.url, "/")[0] == 200
        serve = ["serve", f"--fleet={fleet}", f"--broker={no_broker}"]
        assert main([*serve, f"--listen={taken}"]) == 1
    assert "choose another --listen" in capsys.readouterr().err
    for wrong in ("localhost", "localhost:99999", "http://localhost:1"):
        with pytest.raises(SystemExit):
            main([*serve, f"--listen={wrong}"])
        assert "is not HOST:PORT" in capsys.readouterr().err


def test_serve_prints_the_address_of_its_dashboard(fleet, no_broker):
    serve = [sys.executable, "-m", "edge_pulse", "serve", f"--fleet={fleet}"]
    options = [f"--broker={no_broker}", "--listen=0", "--allow-host=Fleet.example"]
    with subprocess.Popen([*serve, *options], stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if "dashboard at" in line)
            url = re.search(r"http://127\.0\.0\.1:\d+/", line)[0]
            assert json.loads(ask(url, "/status.json", Host="fleet.example:443")[1])["is_served"]
        finally:
            process.terminate()
            process.communicate()
    assert process.returncode == 0
