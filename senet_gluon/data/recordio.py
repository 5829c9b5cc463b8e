"""RecordIO as im2rec writes it. MXNet's own reader isn't thread-safe, and aborts on a truncated file."""

import struct
from pathlib import Path
from typing import BinaryIO

from senet_gluon.data.image_dataset import ImageDataset
from senet_gluon.environment import log
from senet_gluon.errors import SenetError, format_list

_MAGIC = struct.pack("<I", 0xCED7230A)
_HEADER = struct.Struct("<IfQQ")  # count of extra labels, label, two ids


class RecordFile:
    """The encoded images of a .rec file by number. No .idx file is needed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offsets: list[int] = []
        self.labels: list[tuple[float, ...]] = []
        self.empty_count = 0
        size = path.stat().st_size
        with path.open("rb") as file:
            while (offset := file.tell()) < size:
                labels, image = self._read(file)
                self.empty_count += not image
                if image:
                    self.offsets.append(offset)
                    self.labels.append(labels)

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, index: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offsets[index])
            return self._read(file)[1]

    def _read(self, file: BinaryIO) -> tuple[tuple[float, ...], bytes]:
        """A record is stored in pieces wherever its bytes happen to hold the magic number."""
        corruption_error = SenetError(
            f"{self.path} is truncated or corrupt at byte {file.tell()}. Pack it again."
        )
        pieces, more = [], True
        while more:
            frame = file.read(8)
            if len(frame) < 8 or frame[:4] != _MAGIC:
                raise corruption_error
            flag, length = divmod(int.from_bytes(frame[4:], "little"), 1 << 29)
            pieces.append(file.read(length))
            if len(pieces[-1]) < length:
                raise corruption_error
            file.read(-length % 4)
            more = flag in (1, 2)
        record = _MAGIC.join(pieces)
        if len(record) < _HEADER.size:
            raise corruption_error
        extra, label, _, _ = _HEADER.unpack_from(record)
        if len(record) < _HEADER.size + 4 * extra:
            raise corruption_error
        labels = struct.unpack_from(f"<{extra}f", record, _HEADER.size) if extra else (label,)
        return labels, record[_HEADER.size + 4 * extra :]


def read_records(path: Path) -> ImageDataset:
    records = RecordFile(path)
    if records.empty_count:
        log.info("Excluded %d records of %s that hold no image.", records.empty_count, path)
    if len(lengths := {len(labels) for labels in records.labels}) > 1:
        raise SenetError(
            f"{path} has records with {format_list(sorted(lengths))} labels. Each needs the same number."
        )
    return ImageDataset.create(
        records, records.labels, path, describe_key=lambda index: f"{path}, record {index}"
    )
