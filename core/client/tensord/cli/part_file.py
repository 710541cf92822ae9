"""A download's file, until it is whole and gets its name.

    the data | a CRC for each piece, or 0 | a digest of what is being downloaded

Nothing is synced before the end, and so nothing is believed on resuming: a piece counts only if its
bytes have the recorded CRC. With the record in the same file, one lock covers both, and neither can
outlive the other.
"""

import errno
import fcntl
import hashlib
import os
import shutil
import stat
import zlib
from collections.abc import Iterable
from pathlib import Path

from ..errors import Error
from ..progress import size_text

SUFFIX = ".tensorctl-part"
PIECE_BYTES = 16 << 20  # an interruption loses up to this much for each connection
CHUNK_BYTES = 1 << 20
CRC_BYTES = 4


def _is_at(path: Path, info: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.lstat(), info)
    except FileNotFoundError:
        return False


def _open_locked(path: Path) -> int:
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            info = os.fstat(fd)
            if _is_at(path, info):  # else the lock's last holder has renamed or removed it
                if info.st_nlink == 1:
                    return os.dup(fd)
                path.unlink()  # a crash in `_rename` has left it as a second name of the target
        except BlockingIOError:
            message = f"another tensorctl is writing {path}; wait for it, or name another file"
            raise Error("busy", message) from None
        finally:
            os.close(fd)


class PartFile:
    """Threads may work on different pieces at once. A piece is the range of its bytes."""

    def __init__(self, target: Path, may_replace: bool) -> None:
        self._target, self._may_replace = target, may_replace
        self.path = Path(f"{target}{SUFFIX}")
        self._check_target()
        self._fd = _open_locked(self.path)
        self._is_named = True  # `path` is this file, and not that of a later download
        self._is_unexamined = os.fstat(self._fd).st_size > 0  # a mistyped flag must not lose it
        self.has_pieces = False

    def __enter__(self) -> "PartFile":
        return self

    def __exit__(self, *_: object) -> None:
        if not self.has_pieces and not self._is_unexamined:
            self.discard()
        fd, self._fd = self._fd, -1  # so that a thread which is still at work fails
        os.close(fd)

    def _check_target(self) -> None:
        if self._target.exists() and not self._target.is_file():
            raise Error("io_error", f"{self._target} is not a regular file; name another")
        if not self._may_replace and os.path.lexists(self._target):
            raise Error("io_error", f"{self._target} exists; add --force to overwrite it")

    def _take_mode_of_target(self, extra: int = 0) -> None:
        if self._target.exists():
            os.fchmod(self._fd, self._target.stat().st_mode & 0o777 | extra)

    def begin(self, identity: str, length: int) -> None:
        """Keeps what is there only if it was begun with the same identity and length."""
        digest = hashlib.sha256(f"{PIECE_BYTES} {length} {identity}".encode()).digest()
        self._length, self._seed = length, zlib.crc32(digest)
        digest_at = length + CRC_BYTES * -(-length // PIECE_BYTES)
        self._take_mode_of_target(stat.S_IRUSR | stat.S_IWUSR)
        self.has_pieces = os.pread(self._fd, len(digest), digest_at) == digest
        self._is_unexamined = False
        if self.has_pieces:
            return
        os.ftruncate(self._fd, 0)
        disk = shutil.disk_usage(self.path.parent)
        if disk.total and disk.free < length:  # some network file systems report no size
            sizes = f"{size_text(length)} are needed, and {size_text(disk.free)} are free"
            raise OSError(errno.ENOSPC, sizes)
        self._write(memoryview(digest), digest_at)

    def pieces(self) -> list[range]:
        starts = range(0, self._length, PIECE_BYTES)
        return [range(start, min(start + PIECE_BYTES, self._length)) for start in starts]

    def _crc_at(self, piece: range) -> int:
        return self._length + CRC_BYTES * (piece.start // PIECE_BYTES)

    def _write(self, data: memoryview, at: int) -> None:
        while data:
            count = os.pwrite(self._fd, data, at)
            data, at = data[count:], at + count

    def holds(self, piece: range) -> bool:
        recorded = int.from_bytes(os.pread(self._fd, CRC_BYTES, self._crc_at(piece)), "little")
        if not recorded:
            return False
        crc = self._seed
        for at in piece[::CHUNK_BYTES]:
            crc = zlib.crc32(os.pread(self._fd, min(CHUNK_BYTES, piece.stop - at), at), crc)
        return crc == recorded

    def store(self, piece: range, chunks: Iterable[memoryview]) -> None:
        crc, at = self._seed, piece.start
        for chunk in chunks:
            self._write(chunk, at)
            crc, at = zlib.crc32(chunk, crc), at + len(chunk)
        self._write(memoryview(crc.to_bytes(CRC_BYTES, "little")), self._crc_at(piece))
        self.has_pieces = True
        # This starts the writing to disk, and so shortens the last sync, which ignores Ctrl-C.
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._fd, piece.start, len(piece), os.POSIX_FADV_DONTNEED)

    def discard(self) -> None:
        self.has_pieces = False
        if self._is_named:
            self._is_named = False
            self.path.unlink(missing_ok=True)

    def commit(self) -> None:
        try:
            os.fsync(self._fd)  # the slow one, while the record is still there to resume from
        except OSError:
            self.discard()  # the page cache would go on showing bytes that the disk lacks
            raise
        if not _is_at(self.path, os.fstat(self._fd)):
            self._is_named = self.has_pieces = False
            raise Error("io_error", f"{self.path} was removed meanwhile; run the command again")
        self._check_target()
        self.has_pieces = False
        os.ftruncate(self._fd, self._length)
        self._take_mode_of_target()
        os.fsync(self._fd)
        self._rename()

    def _rename(self) -> None:
        if not self._may_replace:
            try:
                os.link(self.path, self._target)  # which never replaces, unlike a rename
                return self.discard()
            except OSError:  # the target has just appeared, or the file system has no links
                self._check_target()
        self.path.replace(self._target)
        self._is_named = False
