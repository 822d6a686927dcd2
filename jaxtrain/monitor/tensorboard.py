"""TensorBoard's event files, written without TensorBoard.

A file is a series of TFRecords, and each holds an `Event` in the protocol buffers' wire format.
"""

import ctypes
import functools
import struct
import time
from pathlib import Path
from typing import BinaryIO

from jaxtrain.monitor.metrics import Row

# Readers take a folder's files in the order of their names. A count keeps that order on any clock.
_NAME = "events.out.tfevents.{}.jaxtrain"
_HEADER, _FOOTER = 12, 4
_STEP_AT = 10  # in an event: after wall_time's key and 8 bytes, and the step's key

# Field numbers of Event, and the values that open a file.
_FILE_VERSION, _SUMMARY, _SESSION_LOG = 3, 5, 7
_VERSION, _START = b"brain.Event:2", b"\x08\x01"


class EventFile:
    """The scalars of one process's rows, in a new file that is made when the first arrives."""

    def __init__(self, folder: Path, resumed_step: int) -> None:
        self._folder, self._resumed_step = folder, resumed_step
        self._file: BinaryIO | None = None

    def append(self, row: Row) -> None:
        self._file = self._file or self._create()
        scalars = (
            _scalar(name, value)
            for name, value in row.items()
            if name != "step" and isinstance(value, int | float)
        )
        self._file.write(_record(row["step"], _SUMMARY, b"".join(scalars)))
        self._file.flush()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _create(self) -> BinaryIO:
        self._folder.mkdir(exist_ok=True)
        number = 1 + max((int(path.suffixes[-2][1:]) for path in _files(self._folder)), default=0)
        file = (self._folder / _NAME.format(f"{number:06}")).open("xb")
        file.write(_record(0, _FILE_VERSION, _VERSION))
        # A TensorBoard that is running has read what `rewind` cut. This makes it forget.
        file.write(_record(self._resumed_step + 1, _SESSION_LOG, _START))
        return file


def rewind(folder: Path, step: int) -> None:
    """Cuts off the events after `step`, and a record that a crash left unfinished."""
    for path in _files(folder):
        size, keep = path.stat().st_size, 0
        with path.open("r+b") as file:
            while header := file.read(_HEADER):
                length = int.from_bytes(header[:8], "little")
                if header != _header(length) or file.tell() + length + _FOOTER > size:
                    break
                if _step_of(file.read(length + _FOOTER)) <= step:
                    keep = file.tell()
            if keep < size:
                file.truncate(keep)


def _files(folder: Path) -> list[Path]:
    return list(folder.glob(_NAME.format("[0-9]" * 6)))


def _record(step: int, field: int, content: bytes) -> bytes:
    event = struct.pack("<BdB", 0x09, time.time(), 0x10) + _varint(step) + _field(field, content)
    return _header(len(event)) + event + _checksum(event)


def _step_of(event: bytes) -> int:
    step = 0
    for index, byte in enumerate(event[_STEP_AT : _STEP_AT + 10]):
        step |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            break
    return step


def _scalar(name: str, value: float) -> bytes:
    """A `Summary.Value`: its tag and its `simple_value`."""
    single = ctypes.c_float(value).value  # struct would raise on what float32 cannot hold
    return _field(1, _field(1, name.encode(errors="replace")) + struct.pack("<Bf", 0x15, single))


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )


@functools.cache
def _header(length: int) -> bytes:
    packed = struct.pack("<Q", length)
    return packed + _checksum(packed)


def _checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and offset as TFRecords store it."""
    crc, table = 0xFFFFFFFF, _crc_table()
    for byte in data:
        crc = table[crc & 0xFF ^ byte] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [crc >> 1 ^ 0x82F63B78 * (crc & 1) for crc in table]
    return table
