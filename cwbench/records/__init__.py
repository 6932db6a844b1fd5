"""What a run leaves behind, the protocols, and the statistics of both. Imports no torch."""

from cwbench.records.protocols import PROTOCOLS, Protocol, ProtocolName
from cwbench.records.record import (
    RECIPE,
    SCHEMA_VERSION,
    Direction,
    Facts,
    Hashes,
    Record,
    Scope,
    Score,
    Setup,
    Supervision,
    pack,
    read_record,
    read_records,
    record_path,
    unpack,
    write_record,
)

__all__ = [
    "PROTOCOLS",
    "RECIPE",
    "SCHEMA_VERSION",
    "Direction",
    "Facts",
    "Hashes",
    "Protocol",
    "ProtocolName",
    "Record",
    "Scope",
    "Score",
    "Setup",
    "Supervision",
    "pack",
    "read_record",
    "read_records",
    "record_path",
    "unpack",
    "write_record",
]
