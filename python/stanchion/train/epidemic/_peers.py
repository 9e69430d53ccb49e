"""The list of a network's nodes."""

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stanchion.common.extras import require_extra
from stanchion.common.files.fields import text_of
from stanchion.common.files.tables import read_table

_ADDRESS = re.compile(r"([a-z0-9_.-]+|\[[0-9a-f:.]+\]):([0-9]{1,5})")


@dataclass(frozen=True)
class Peer:
    """`address` is HOST:PORT. `certificate` names the PEM file that identifies the peer."""

    name: str
    address: str
    certificate: str | Path | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name or not self.name.isprintable():
            raise ValueError(f"name must be printable text, got {self.name!r}")
        object.__setattr__(self, "address", plain_address(self.address))


def plain_address(address: str) -> str:
    match = _ADDRESS.fullmatch(str(address).strip().lower())
    if not match or not 0 < int(match[2]) < 2**16:
        raise ValueError(f"address must be HOST:PORT, such as 127.0.0.1:7001, got {address!r}")
    return f"{'127.0.0.1' if match[1] == 'localhost' else match[1]}:{int(match[2])}"


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.rpartition(":")[0].strip("[]")).is_loopback
    except ValueError:  # a host's name
        return False


def read_peers(source: str | Path | Sequence[Peer]) -> list[Peer]:
    """The nodes in a table. Certificates in it are relative to its folder."""
    if not isinstance(source, str | Path):
        return _checked({f"peers[{k}]": peer for k, peer in enumerate(source)})
    peers = {}
    for place, row in read_table(source, ["name", "address"]):
        try:
            certificate = text_of(row, "certificate")
            peers[f"{source}, {place}"] = Peer(
                text_of(row, "name") or "",
                text_of(row, "address") or "",
                Path(source).parent / Path(certificate).expanduser() if certificate else None,
            )
        except (TypeError, ValueError) as error:
            raise ValueError(f"{source}, {place}: {error}") from None
    return _checked(peers)


def index_of(name: str, peers: Sequence[Peer]) -> int:
    """The place in the list of the peer with this name, in any letter case."""
    names = [peer.name.casefold() for peer in peers]
    if str(name).casefold() not in names:
        raise ValueError(f"name must be in the peer list, as {peers[0].name} is, got {name!r}")
    return names.index(str(name).casefold())


def keygen(key: str | Path, certificate: str | Path, *, days: int = 3650) -> None:
    """Writes a node's new private key, and the certificate that goes into the peer list."""
    require_extra("cluster")
    from stanchion.train.epidemic._tls import write_identity

    write_identity(Path(key), Path(certificate), days)


def _checked(peers: dict[str, Peer]) -> list[Peer]:
    taken = set()
    for place, peer in peers.items():
        if not isinstance(peer, Peer):
            raise TypeError(f"{place} must be a Peer, got {type(peer).__name__}")
        for field, value in (("name", peer.name), ("address", peer.address)):
            if (field, value.casefold()) in taken:
                raise ValueError(f"{place}: the {field} {value} is listed twice")
            taken.add((field, value.casefold()))
    lacking = [place for place, peer in peers.items() if peer.certificate is None]
    if 0 < len(lacking) < len(peers):
        raise ValueError(f"{lacking[0]}: a certificate is missing, and other peers have one")
    return list(peers.values())
