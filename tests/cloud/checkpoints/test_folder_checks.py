"""What --files refuses, and what it must still ship."""

import datetime
import json
import logging
import re
import textwrap
import warnings

import numpy as np
import pytest
import torch
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, pkcs12
from onnx import TensorProto, helper
from safetensors.numpy import save

from edge_pulse import Gates, Publisher
from edge_pulse.bundle.policy import Clip, First, Linear, Normalize, PolicyDescription, Rescale
from edge_pulse.cli.main import main
from edge_pulse_cloud.checkpoints import ReadOptions
from edge_pulse_device.policies import load_policy
from support.events import events_in
from support.exports import EXPORTERS, consecutive_policies, exported
from support.onnx_models import counter, model, tensor, value
from support.paths import GOLDEN_FILES
from support.watching import job_in

BOM = b"\xef\xbb\xbf"
POLICY = PolicyDescription(3, 2, (Linear("w"),)).to_json()
WEIGHTS = {"model.safetensors": save({"w": np.ones((2, 3), np.float32)})}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my export é").mkdir()
    return tmp_path / "my export é"


@pytest.fixture
def refusal(folder, capsys):
    """Adds files to the folder, and returns the error of a dry run, which is empty if it passes."""

    def run(files, *options):
        for name, data in files.items():
            (folder / name).write_bytes(data)
        status = main(["publish", str(folder), "--files", "--dry-run", *options])
        error = capsys.readouterr().err
        assert bool(status) == bool(error)
        return error

    return run


@pytest.fixture
def publisher(fleet, no_broker):
    with Publisher(fleet, no_broker) as opened:
        yield opened


def policy_with(number):
    policy = next(consecutive_policies()).requires_grad_(False)
    policy[2].weight[5, 7] = number
    return policy


def with_external_data(number):
    weight = tensor("w", [[1, number]])
    data = weight.raw_data
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="w.data")
    nodes = [helper.make_node("Mul", ["obs", "w"], ["out"])]
    graph = model(nodes, [value("obs", 1, 2)], [value("out", 1, 2)], [weight])
    return {"policy.x": graph, "w.data": data}


@pytest.mark.parametrize("kind", EXPORTERS)
def test_nan_is_refused_in_every_container_and_infinity_unless_allowed(kind, refusal, tmp_path):
    def files(number):
        if kind == "onnx_external":  # torch's exporter for it takes seconds
            return with_external_data(number)
        return exported(kind, policy_with(number), tmp_path / str(number) / "policy.x")

    assert not refusal(files(1.0))
    error = refusal(files(np.nan), "--allow-infinite", "*")
    assert "in policy.x, tensor" in error and "holds a NaN" in error
    error = refusal(files(-np.inf), "--allow-infinite", "0.*")
    name = "w" if kind == "onnx_external" else "2.weight"
    assert "in policy.x, tensor" in error and "holds an infinity" in error
    name = error.split("'")[1] if kind == "onnx" else name  # the exporter renames it
    assert f"pass --allow-infinite {name!r}" in error
    assert not refusal({}, "--allow-infinite", name)
    assert not refusal({}, "--allow-infinite", "policy.*")


def test_nan_is_found_in_formats_that_are_not_split(refusal, folder):
    np.savez_compressed(folder / "a.npz", w=np.array([np.nan]))
    assert "in a.npz" in refusal({})
    (folder / "a.npz").unlink()
    np.save(folder / "a.npy", np.array([np.nan]))
    assert "in a.npy" in refusal({})
    np.save(folder / "a.npy", np.array([{}, np.nan]))  # never unpickled, so just bytes
    assert not refusal({})
    torch.save({"w": torch.tensor(np.nan)}, folder / "b.pt", _use_new_zipfile_serialization=False)
    assert "in b.pt" in refusal({})


def test_what_is_no_weight_may_be_anything(refusal, folder):
    storage = torch.tensor([1.0, 2.0, np.nan])
    callbacks = {"ModelCheckpoint": {"kth_value": torch.tensor(np.inf)}}
    torch.save({"state_dict": {"w": storage[:2]}, "callbacks": callbacks}, folder / "last.ckpt")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = torch.jit.trace(lambda x: x.maximum(torch.tensor(-np.inf)), torch.ones(2))
        traced.save(str(folder / "traced.pt"))
    constants = [tensor("fill", -np.inf), tensor("nothing", np.nan)]
    assert not refusal({"a.onnx": model([], [], [], constants), "data.zip": b"not a zip at all"})


@pytest.mark.parametrize("name", ["policy.json", "gates.json"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text.encode("utf-16"), "not UTF-8"),
        (lambda text: text.encode("utf-16-le"), "not UTF-8"),
        (lambda text: text.replace('"w"', '"é"').encode("latin-1"), "not UTF-8"),
        (lambda text: text.replace("{", "{\r\n// tuned\r\n", 1).encode(), "line 2 has a comment"),
        (lambda text: f"/* tuned */{text}".encode(), "line 1 has a comment"),
        (lambda text: f"{text}\n\n# tuned".encode(), "line 3 has a comment"),
        (lambda text: f"{text[:-1]},\n}}".encode(), "comma before a closing bracket"),
        (lambda text: text[:-1].encode(), "not JSON at line 1"),
        (lambda text: text.replace("{", '{"a // #": 1,', 1).encode(), "unknown field `a // #`"),
        (lambda text: text.replace('"format":1', '"format":9').encode(), "format 9"),
    ],
)
def test_broken_json_is_refused_with_its_file_and_cause(name, spoil, cause, refusal):
    files = {"policy.json": POLICY, "gates.json": Gates("w").to_json(), **WEIGHTS}
    error = refusal(files | {name: spoil(files[name].decode())})
    assert name in error and cause in error


def test_gates_in_another_letter_case_are_not_ignored(refusal):
    assert "rename it to gates.json" in refusal({"Gates.JSON": Gates("w").to_json(), **WEIGHTS})


@pytest.mark.parametrize(
    ("steps", "files", "cause"),
    [
        ([Linear("v")], {}, "no tensor 'v'"),
        ([Linear("w"), Linear("w")], {}, "step 2 (linear) of policy.json"),
        ([Linear("w", "w")], {}, "'w' has shape (2, 3)"),
        ([First(4)], {}, "keeps 4 values"),
        ([Linear("w"), Clip(1, -1)], {}, "no finite value lies between"),
        ([Linear("w"), Rescale(1, -1)], {}, "not a finite range"),
        ([Linear("w"), Normalize("v", "v")], {"v": save({"v": -np.ones(2)})}, "above zero"),
        ([Linear("v")], {"v": save({"v": np.ones((2, 3), np.int8)})}, "floating-point"),
        ([], {}, "action_size is 2"),
        ([Linear("w")], {"gates.json": Gates(None, None, [1], [1]).to_json()}, "turn 1 values"),
    ],
)
def test_a_policy_that_does_not_fit_its_folder_is_refused(steps, files, cause, refusal):
    policy = PolicyDescription(3, 2, tuple(steps)).to_json()
    assert cause in refusal({"policy.json": policy, **WEIGHTS, **files})


def test_a_dry_run_finds_gates_that_are_given_twice(refusal):
    assert "leave out --robot-id" in refusal({"gates.json": Gates().to_json()}, "--robot-id", "a")


def test_a_sound_folder_with_boms_ships_and_runs(folder, refusal, fleet, no_broker):
    files = {"policy.json": BOM + POLICY + b"\r\n", "gates.json": BOM + Gates("a").to_json()}
    assert not refusal(files | WEIGHTS)
    options = ["--fleet", str(fleet), "--broker", no_broker, "--wait", "0"]
    assert main(["publish", str(folder), "--files", *options]) == 0
    with Publisher(fleet, no_broker) as publisher:
        assert load_policy(publisher.latest)([1, 2, 3]).tolist() == [6, 6]


def test_the_action_output_is_checked_against_the_model(refusal):
    assert "0 ONNX files" in refusal(WEIGHTS, "--action-output", "mean")
    assert "one of h_out, actions" in refusal({"a.onnx": counter(1)}, "--action-output", "mean")
    assert not refusal({}, "--action-output", "h_out")
    named = {"policy.json": (GOLDEN_FILES / "policy-v2.json").read_bytes()}
    assert "no output 'mean'" in refusal(named)
    assert "leave out --action-output" in refusal({}, "--action-output", "h_out")


KEY = ec.derive_private_key(12345, ec.SECP256R1())
PLAIN, LOCKED = serialization.NoEncryption(), serialization.BestAvailableEncryption(b"secret")
PEM = KEY.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, PLAIN)
NAME, DAY = x509.Name.from_rfc4514_string("CN=robot"), datetime.datetime(2030, 1, 1)
CERTIFICATE = x509.CertificateBuilder(NAME, NAME, KEY.public_key(), 1, DAY, DAY).sign(
    KEY, hashes.SHA256()
)
TRUST = GOLDEN_FILES / "trust-v1"
OWN = ["fleet/root.key", "fleet/publisher.key", "device/private.key", "revoked/device.key"]
KEYS = {
    "pkcs8": PEM,
    "locked": KEY.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, LOCKED),
    "headers": KEY.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, LOCKED),
    "openssh": KEY.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, PLAIN),
    "pgp": PEM.replace(b"PRIVATE KEY-----\n", b"PGP PRIVATE KEY BLOCK-----\nVersion: 2\n\n"),
    "after a certificate": CERTIFICATE.public_bytes(Encoding.PEM) + PEM,
    "json": json.dumps({"private_key": PEM.decode()}).encode(),
    "yaml": b"key: |\n" + textwrap.indent(PEM.decode(), "    ").encode(),
    "putty": b"PuTTY-User-Key-File-3: ssh-ed25519\nPrivate-Lines: 1\n" + PEM.split(b"\n")[1],
    "jwk": json.dumps({"kty": "OKP", "d": "a-" * 22}).encode(),
    **{name: (TRUST / name).read_bytes() for name in OWN},
}
BINARY_KEYS = [
    KEY.private_bytes(Encoding.DER, PrivateFormat.PKCS8, PLAIN),
    KEY.private_bytes(Encoding.DER, PrivateFormat.PKCS8, LOCKED),
    KEY.private_bytes(Encoding.DER, PrivateFormat.TraditionalOpenSSL, PLAIN),
    pkcs12.serialize_key_and_certificates(b"a", KEY, CERTIFICATE, None, LOCKED),
]


@pytest.mark.parametrize("kind", KEYS)
def test_a_private_key_is_known_by_its_content(kind, refusal):
    key = KEYS[kind]
    for saved in (key, BOM + key.replace(b"\n", b"\r\n"), key.decode().encode("utf-16")):
        assert "notes.bak holds a private key" in refusal({"notes.bak": saved})


def test_a_binary_private_key_is_known_too(refusal):
    for key in BINARY_KEYS:
        assert "blob holds a private key" in refusal({"blob": key})


def test_certificates_and_public_keys_still_ship(refusal):
    public, formats = KEY.public_key(), serialization.PublicFormat
    own = ["fleet/fleet.json", "device/request.json", "device/enrolment.json"]
    contents = [
        *(CERTIFICATE.public_bytes(encoding) for encoding in (Encoding.PEM, Encoding.DER)),
        public.public_bytes(Encoding.PEM, formats.SubjectPublicKeyInfo),
        public.public_bytes(Encoding.DER, formats.SubjectPublicKeyInfo),
        public.public_bytes(Encoding.OpenSSH, formats.OpenSSH),
        pkcs12.serialize_key_and_certificates(None, None, None, [CERTIFICATE], PLAIN),
        b"Yours starts with -----BEGIN PRIVATE KEY-----\n" + CERTIFICATE.public_bytes(Encoding.PEM),
        *((TRUST / name).read_bytes() for name in own),
    ]
    assert not refusal({f"{number}.pem": data for number, data in enumerate(contents)})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"policy.onnx": counter(np.nan)}, r"in policy\.onnx holds a NaN"),
        (with_external_data(np.nan), r"in policy\.x holds a NaN"),
        ({"gates.json": b"{} // none"}, r"gates\.json.*comment"),
        ({"tls/a.pem": memoryview(PEM)}, r"tls/a\.pem holds a private key"),
    ],
)
def test_the_library_warns_of_a_key_and_of_what_all_agents_reject(
    files, message, publisher, caplog
):
    assert publisher.publish({}, files=files).version == 1
    [warning] = events_in(caplog, "suspect_files")
    assert re.search(message, warning.getMessage())


def test_the_library_still_ships_what_an_own_runtime_may_want(publisher, caplog):
    files = {"policy.json": b'{"gain": 3}', "policy.onnx": counter(np.inf)}
    assert publisher.publish({}, files=files).version == 1
    assert not events_in(caplog, "suspect_files")


@pytest.fixture
def job(fleet, publisher, tmp_path, caplog):
    caplog.set_level(logging.INFO, "edge_pulse")
    with job_in(tmp_path / "run", fleet, publisher, caplog) as made:
        yield made


def test_watch_skips_a_bad_folder_and_goes_on(publisher, job):
    job.watch(ReadOptions(files=True, action_output="actions", allow_infinite=()))
    job.write("step_1/policy.onnx", counter(np.inf))
    assert job.run() == []
    assert "in policy.onnx, tensor 'stride' holds an infinity" in job.complaints()[0]
    job.write("step_2/policy.onnx", counter(2))
    assert job.run() == ["step_2"]
    assert json.loads(publisher.latest.files["policy.json"])["action_output"] == "actions"
