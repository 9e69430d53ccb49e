"""Mutual TLS without an authority: the peer list pins one self-signed certificate per node."""

import datetime
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from stanchion.train.epidemic._peers import Peer

_PEM = serialization.Encoding.PEM
_PLAIN_KEY = (_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def write_identity(key_path: Path, certificate_path: Path, days: int) -> None:
    """A new private key, which only its owner can read, and its certificate."""
    for path in (key_path, certificate_path):
        if path.exists():
            raise ValueError(f"{path} exists, and is never overwritten")
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    label = f"{secrets.token_hex(8)}.invalid"  # never looked up, so the node may change its host
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, label)])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))  # clocks differ
        .not_valid_after(now + datetime.timedelta(days=days))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(label)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    key_path.parent.mkdir(parents=True, exist_ok=True)
    with open(key_path, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(key.private_bytes(*_PLAIN_KEY))
    certificate_path.write_bytes(certificate.public_bytes(_PEM))


class Credentials:
    """Of the node `peers[index]`."""

    def __init__(self, peers: Sequence[Peer], index: int, key: Path) -> None:
        certificates, self._labels = zip(*map(_read_certificate, peers), strict=True)
        owners: dict[bytes, str] = {}
        for peer, certificate in zip(peers, certificates, strict=True):
            # TLS finds a certificate by its subject, so a copied one would shut its owner out.
            marks = {"key": _public_bytes(certificate), "subject": _subject(certificate)}
            for what, mark in marks.items():
                if (owner := owners.setdefault(mark, peer.name)) != peer.name:
                    raise ValueError(f"the certificates of {owner} and {peer.name} have one {what}")
        try:
            private = serialization.load_pem_private_key(key.read_bytes(), None)
        except (TypeError, ValueError):
            raise ValueError(f"{key} must be a private key in PEM form, with no password") from None
        if private.public_key() != certificates[index].public_key():
            raise ValueError(f"{key} is not the key of {peers[index].name}'s certificate")
        self._certificates = [certificate.public_bytes(_PEM) for certificate in certificates]
        self._own = private.private_bytes(*_PLAIN_KEY), self._certificates[index]

    def for_server(self) -> grpc.ServerCredentials:
        roots = b"".join(self._certificates)
        return grpc.ssl_server_credentials([self._own], roots, require_client_auth=True)

    def for_peer(self, index: int) -> tuple[grpc.ChannelCredentials, str]:
        """Credentials that trust that peer's certificate alone, and the name in it."""
        credentials = grpc.ssl_channel_credentials(self._certificates[index], *self._own)
        return credentials, self._labels[index]


def _read_certificate(peer: Peer) -> tuple[x509.Certificate, str]:
    path = Path(str(peer.certificate))
    try:
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
        label = names.value.get_values_for_type(x509.DNSName)[0]
        if certificate.issuer != certificate.subject:
            raise ValueError
    except (ValueError, IndexError, x509.ExtensionNotFound):
        raise ValueError(
            f"{path} must be a self-signed PEM certificate with a DNS name, as `stanchion epidemic "
            "keygen` writes"
        ) from None
    if (end := certificate.not_valid_after_utc) < datetime.datetime.now(datetime.UTC):
        raise ValueError(f"{path} expired on {end:%Y-%m-%d}")
    return certificate, label


def _public_bytes(certificate: x509.Certificate) -> bytes:
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return certificate.public_key().public_bytes(_PEM, form)


def _subject(certificate: x509.Certificate) -> bytes:
    return "".join(certificate.subject.rfc4514_string().lower().split()).encode()
