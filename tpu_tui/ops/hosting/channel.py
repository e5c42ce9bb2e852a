"""Starting tpu-tui on another machine through the user's own `ssh`, and talking to it."""

import base64
import json
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from tpu_tui import __version__
from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.model import Json
from tpu_tui.settings import Settings
from tpu_tui.text import natural_key, shell_word

PROTOCOL = 2
GREETING = b"tpu-tui handover ready\n"  # whatever the login prints before this is not ours
_HOST = re.compile(r"(?:[\w.%+\[][\w.%+\[\]:/-]*@)*[\w\[:][\w.%\[\]:/-]*", re.ASCII)
_MISSING, _TOO_OLD, _SSH_FAILED = 97, 98, 255
# One line with no single quote, backslash or `!`, so that any login shell hands it to sh as it is.
_START = "; ".join(
    [
        'PATH="$PATH:$HOME/.local/bin:$HOME/google-cloud-sdk/bin:/usr/local/bin:/opt/homebrew/bin:/snap/bin"',
        "command -v tpu-tui >/dev/null"
        ' || PATH="$PATH:$("$SHELL" -lc "printenv PATH" </dev/null 2>/dev/null | tail -n 1)"',
        f"command -v tpu-tui >/dev/null || exit {_MISSING}",
        f"tpu-tui handover --help </dev/null >/dev/null 2>&1 || exit {_TOO_OLD}",
        'exec tpu-tui handover "$0"',
    ]
)


def checked_host(host: str) -> str:
    """ssh would take a leading dash for an option, and may put the name into a ProxyCommand's shell line."""
    if not _HOST.fullmatch(host):
        raise BadInput(
            f"{host!r} is not an SSH host.",
            "Write it like box or ada@box.example.com. Put a port, a key or a jump host in ~/.ssh/config.",
        )
    return host


def errand(host: str, settings: Settings, **task: Any) -> Json:
    """What the other end is asked to do. It goes on a command line, so it holds no secret."""
    shared = {"project": settings.project, "read_only": settings.read_only}
    return {"protocol": PROTOCOL, "version": __version__, "host": host, **shared, **task}


def read_errand(word: str) -> Json:
    """Raises if the two ends could misunderstand each other."""
    try:
        asked = dict(json.loads(base64.urlsafe_b64decode(word)))
        protocol, version, host = int(asked["protocol"]), str(asked["version"]), str(asked["host"])
    except (ValueError, TypeError, KeyError) as error:
        raise BadInput("handover is what --on starts on the other machine.", "Use --on HOST.") from error
    if protocol > PROTOCOL or natural_key(version) > natural_key(__version__):
        raise _too_old(host, version)
    return asked


def run_on_terminal(asked: Json) -> int:
    """The other end gets this terminal. Returns its exit code."""
    with _ssh(asked, ["-t", "-oLogLevel=ERROR"]) as process:
        return _exit_code(asked["host"], process.wait())


class Channel:
    """Lines of JSON and raw bytes, between two ends. Each method raises EOFError if the other has gone."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader, self._writer = reader, writer

    def send(self, message: Mapping[str, Any]) -> None:
        self.write(json.dumps(message).encode() + b"\n")

    def write(self, data: bytes) -> None:
        try:
            self._writer.write(data)
            self._writer.flush()
        except BrokenPipeError as error:
            raise EOFError from error

    def read(self, size: int) -> bytes:
        if len(data := self._reader.read(size)) < size:
            raise EOFError
        return data

    def lines(self) -> Iterator[bytes]:
        """All that is still to come."""
        return iter(self._reader)

    def receive(self) -> Json:
        line = self._reader.readline()
        if not line.endswith(b"\n"):
            raise EOFError
        return dict(json.loads(line))


class Ended(Exception):
    """The other end exited, and has said why on standard error."""

    def __init__(self, code: int) -> None:
        self.code = code


@contextmanager
def connected(asked: Json) -> Iterator[Channel]:
    """Raises Ended unless the other end exits with 0. It takes our leaving as the order to exit."""
    with _ssh(asked, ["-T"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin and process.stdout
        cut_short = True
        with suppress(EOFError):
            if not any(line.endswith(GREETING) for line in process.stdout):
                raise EOFError
            yield Channel(process.stdout, process.stdin)
            cut_short = False
        if (code := _exit_code(asked["host"], process.wait())) or cut_short:
            raise Ended(code or 1)


@contextmanager
def _ssh(asked: Json, options: Sequence[str], **streams: Any) -> Iterator["subprocess.Popen[bytes]"]:
    word = base64.urlsafe_b64encode(json.dumps(asked).encode()).decode()
    # A host's entry may start tmux or forward ports, as suits a login.
    fixed = ["-oRemoteCommand=none", "-oClearAllForwardings=yes", "-oServerAliveInterval=30"]
    argv = ["ssh", *options, *fixed, "--", checked_host(asked["host"]), f"sh -c '{_START}' {word}"]
    try:
        process = subprocess.Popen(argv, **streams)
    except OSError as error:
        raise TpuTuiError(f"Cannot start ssh: {error.strerror}.", "Install an OpenSSH client.") from error
    try:
        yield process
    finally:
        process.terminate()
        process.wait()
        for stream in filter(None, (process.stdin, process.stdout)):
            with suppress(OSError):
                stream.close()


def _exit_code(host: str, code: int) -> int:
    ssh = f"ssh {shell_word(host)}"
    if code == _MISSING:
        raise TpuTuiError(
            f"tpu-tui is not installed on {host}.",
            f"Log in with `{ssh}`, and install it with pipx or uv, or link it into ~/.local/bin.",
        )
    if code == _TOO_OLD:
        raise _too_old(host, __version__)
    if code == _SSH_FAILED or code < 0:
        raise TpuTuiError(
            f"The connection to {host} failed, or was lost.",
            f"Check that `{ssh}` works. Any job that has started goes on: tpu-tui jobs --on {host}",
        )
    return code


def _too_old(host: str, version: str) -> TpuTuiError:
    return TpuTuiError(
        f"tpu-tui on {host} is too old, or does not start.",
        f"Log in with `ssh {shell_word(host)}`, and upgrade it to match the one here ({version}).",
    )
