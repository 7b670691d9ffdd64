"""Make the certificates, passwords, fleet and device identities that compose.yaml mounts.

No secret is overwritten: a second run adds what is missing, such as a new --device, and removes
the logins of revoked devices.
"""

import argparse
import datetime
import ipaddress
import os
import sys
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from edge_pulse.errors import EdgePulseError
from edge_pulse.events import printable
from edge_pulse.keys.enrolment import enroll_device, init_fleet
from edge_pulse.keys.folders import DEVICE_KEY_FILE, FLEET_FILE, load_fleet
from edge_pulse.names import checked_name, escaped
from edge_pulse_cloud.broker_access import CLOUD_USER, write_access

LOCAL_HOSTS = ("broker", "localhost", "127.0.0.1")
CONTAINER_ID = 1000
CA_DAYS = 3650
SERVER_DAYS = 825
PEM = serialization.Encoding.PEM


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path(__file__).parent / "secrets", help="default: %(default)s")
    add("--device", action="append", default=[], metavar="NAME", help="enroll beside robot-1")
    add("--host", action="append", default=[], help="a name or address that devices connect to")
    add("--encrypt", action="store_true", help="hide releases from the broker")
    args = parser.parse_args()
    try:
        devices = [checked_name("device", name) for name in ("robot-1", *args.device)]
        hosts = [subject_name(host) for host in (*LOCAL_HOSTS, *args.host)]
        make_secrets(args.out.expanduser(), devices, hosts, args.encrypt)
    except (EdgePulseError, OSError, ValueError) as error:
        print(f"make_secrets: {printable(str(error))}", file=sys.stderr)
        return 1
    return 0


def make_secrets(
    out: Path, devices: list[str], hosts: list[x509.GeneralName], encrypt: bool
) -> None:
    os.umask(0o077)
    existing = {out, *out.rglob("*")} if out.exists() else set()
    fleet = out / "fleet"
    has_fleet = (fleet / FLEET_FILE).exists()
    if encrypt and has_fleet and load_fleet(fleet).content_key is None:
        raise EdgePulseError(f"{fleet} is not encrypted; for a new fleet, choose another --out")
    make_certificates(out, hosts)
    if not has_fleet:
        init_fleet(fleet, encrypt)
    for name in devices:
        folder = login_folder(out, escaped(name))
        if not (folder / DEVICE_KEY_FILE).exists():
            enroll_device(fleet, name, folder)
    logins = write_access(
        fleet.absolute(), out / "broker", lambda user: login_folder(out, user) / "broker.password"
    )
    for user in logins.added:
        create(login_folder(out, user) / "ca.crt", (out / "ca" / "ca.crt").read_bytes())
    for user in logins.removed:
        print(f"removed the login of revoked {printable(user)}")
    (out / "broker-data").mkdir(exist_ok=True)

    # The containers run as the files' owner, and never as root.
    as_root = os.geteuid() == 0
    uid, gid = (CONTAINER_ID, CONTAINER_ID) if as_root else (os.geteuid(), os.getegid())
    create(out / "compose.env", f"EDGE_PULSE_USER={uid}:{gid}\n".encode())
    for path in sorted(set(out.rglob("*")) - existing):
        if as_root and path.relative_to(out).parts[0] != "ca":
            os.chown(path, uid, gid)
        if path.is_file():
            print(f"made {printable(str(path))}")


def make_certificates(out: Path, hosts: list[x509.GeneralName]) -> None:
    ca_path, server_path = out / "ca" / "ca.crt", out / "broker" / "server.crt"
    if server_path.exists():
        server = x509.load_pem_x509_certificate(server_path.read_bytes())
        covered = server.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        if missing := [str(host.value) for host in hosts if host not in covered]:
            raise EdgePulseError(
                f"{server_path} does not cover {', '.join(missing)}; "
                "delete it and run this again with every --host"
            )
        return
    ca_key_path = out / "ca" / "ca.key"
    if ca_path.exists() and not ca_key_path.exists():
        raise EdgePulseError(f"{ca_key_path} is missing; put it back to issue {server_path}")
    ca_key = private_key(ca_key_path)
    ca = (
        certificate("edge-pulse CA", ca_key, ca_key, CA_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(
            x509.KeyUsage(
                digital_signature=False,
                content_commitment=False,
                key_encipherment=False,
                data_encipherment=False,
                key_agreement=False,
                key_cert_sign=True,
                crl_sign=True,
                encipher_only=False,
                decipher_only=False,
            ),
            critical=True,
        )
    )
    create(ca_path, ca.sign(ca_key, hashes.SHA256()).public_bytes(PEM))
    issued = (
        certificate("broker", private_key(out / "broker" / "server.key"), ca_key, SERVER_DAYS)
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    create(server_path, issued.sign(ca_key, hashes.SHA256()).public_bytes(PEM))


def certificate(
    subject: str, key: ec.EllipticCurvePrivateKey, ca_key: ec.EllipticCurvePrivateKey, days: int
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.timezone.utc)
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]))
        .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "edge-pulse CA")]))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))  # A robot's clock may run behind.
        .not_valid_after(now + datetime.timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), critical=False
        )
    )


def private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    fresh = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    create(path, fresh)
    key = serialization.load_pem_private_key(path.read_bytes(), password=None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise EdgePulseError(f"{path} is not an elliptic-curve key; move it away for a new one")
    return key


def subject_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not host or any(character in host for character in ":/ "):
            raise EdgePulseError(f"--host {host!r} must be a bare name or address") from None
        return x509.DNSName(host.encode("idna").decode().lower())


def login_folder(out: Path, user: str) -> Path:
    return out / "cloud" if user == CLOUD_USER else out / "devices" / user


def create(path: Path, content: bytes) -> None:
    """Write the file unless it exists."""
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(content)


if __name__ == "__main__":
    sys.exit(main())
