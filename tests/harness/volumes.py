"""Small volumes of their own for brokers, and the faults that real disks have. It needs root."""

import contextlib
import errno
import fcntl
import os
import shutil
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

from harness.needs import need, need_program

_BLKIO = Path("/sys/fs/cgroup/blkio")
_UNIFIED = Path("/sys/fs/cgroup")
_EXT4_IOC_SHUTDOWN, _EXT4_NO_LOG_FLUSH = 0x8004587D, 2


class Volume:
    """A mounted file system. `device` is its loop device, if it has one."""

    def __init__(self, path: Path, device: str | None = None):
        self.path = path
        self.device = device

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free

    def fill(self, left_bytes: int = 0) -> None:
        """Grows a foreign file until this much is free. With 0, not even root finds a block."""
        with (self.path / "ballast").open("ab", buffering=0) as ballast:
            chunk_bytes = 1 << 20
            while chunk_bytes >= 512:
                wanted = self.free_bytes() - left_bytes if left_bytes else chunk_bytes
                if wanted <= 0:
                    return
                try:
                    ballast.write(bytes(min(wanted, chunk_bytes)))
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
                    chunk_bytes //= 2

    def remove_ballast(self) -> None:
        (self.path / "ballast").unlink()

    def resize(self, size_mib: int) -> None:
        """Only for tmpfs."""
        _run("mount", "-o", f"remount,size={size_mib}m", self.path)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Every write hangs, and a process that is in one cannot even be killed. Only for ext4."""
        _run("fsfreeze", "--freeze", self.path)
        try:
            yield
        finally:
            _run("fsfreeze", "--unfreeze", self.path)

    def fail(self) -> None:
        """Every write fails with EIO until `remount`, and unflushed data is lost. Only for ext4."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.ioctl(descriptor, _EXT4_IOC_SHUTDOWN, struct.pack("I", _EXT4_NO_LOG_FLUSH))
        finally:
            os.close(descriptor)

    def remount(self) -> None:
        """No process may be using the volume. Only for ext4."""
        _run("umount", self.path)
        _run("mount", self.device, self.path)

    @contextlib.contextmanager
    def throttled(self, pid: int, writes_per_second: int) -> Iterator[None]:
        """Limits the writes that this process sends to the device, as by fsync. Only for ext4."""
        number = Path(self.device).stat().st_rdev
        device, is_v1 = f"{os.major(number)}:{os.minor(number)}", _BLKIO.is_dir()
        root, controllers = _BLKIO if is_v1 else _UNIFIED, _UNIFIED / "cgroup.subtree_control"
        has_io = is_v1 or (controllers.exists() and "io" in controllers.read_text().split())
        need(has_io and os.access(root, os.W_OK), "a cgroup that limits block I/O")
        lines = Path(f"/proc/{pid}/cgroup").read_text().splitlines()
        origin = next(it.split(":", 2)[2] for it in lines if (":blkio:" if is_v1 else "0::") in it)
        group = root / f"millrace-test-{pid}"
        limit = group / ("blkio.throttle.write_iops_device" if is_v1 else "io.max")
        group.mkdir()
        try:
            limit.write_text(f"{device} {'' if is_v1 else 'wiops='}{writes_per_second}")
            (group / "cgroup.procs").write_text(str(pid))
            yield
        finally:
            limit.write_text(f"{device} {'0' if is_v1 else 'wiops=max'}")
            with contextlib.suppress(ProcessLookupError):
                (root / origin.lstrip("/") / "cgroup.procs").write_text(str(pid))
            group.rmdir()


@contextlib.contextmanager
def tmpfs(path: Path, size_mib: int) -> Iterator[Volume]:
    _need_root()
    path.mkdir(parents=True, exist_ok=True)
    _run("mount", "-t", "tmpfs", "-o", f"size={size_mib}m", "volume", path)
    try:
        yield Volume(path)
    finally:
        _run("umount", "--lazy", path)


@contextlib.contextmanager
def ext4(path: Path, size_mib: int) -> Iterator[Volume]:
    """On a loop device, whose sparse image lies beside `path`."""
    _need_root()
    for program in ("mkfs.ext4", "losetup", "fsfreeze"):
        need_program(program)
    need(Path("/dev/loop-control").exists(), "loop devices")
    path.mkdir(parents=True, exist_ok=True)
    image = path.with_name(f"{path.name}.img")
    with contextlib.ExitStack() as cleanup:
        with image.open("wb") as file:
            file.truncate(size_mib << 20)
        cleanup.callback(image.unlink)
        _run("mkfs.ext4", "-q", "-m", "0", "-b", "4096", image)
        device = _run("losetup", "--find", "--show", image)
        cleanup.callback(_run, "losetup", "--detach", device)
        _run("mount", device, path)
        cleanup.callback(_run, "umount", "--lazy", path)
        yield Volume(path, device)


def _need_root() -> None:
    need(os.geteuid() == 0, "root, to mount volumes")


def _run(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
