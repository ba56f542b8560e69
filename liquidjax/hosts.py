"""Several hosts on one search, through `jax.distributed`.

Members never talk to each other, so hosts need no collectives. They trade results once a generation
through the coordinator's key-value store, and watch each other's heartbeats there: a host waiting
in a collective could not tell a slow peer from a dead one.
"""

import contextlib
import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from liquidjax.errors import RunError

SILENCE_SECONDS = 20.0
RESUME = "Run the same command again, on any number of hosts, to resume."
_CHUNK = 2**26
_connections = itertools.count()
_connected: list["_SeveralHosts"] = []  # A search inside a run shares the run's connection.


@contextlib.contextmanager
def connected_hosts() -> Iterator["Hosts"]:
    """Every host must enter this together. If one leaves it by an error, all the others do."""
    if jax.process_count() == 1 or _connected:
        yield _connected[-1] if _connected else ALONE
        return
    _connected.append(hosts := _SeveralHosts())
    try:
        yield hosts
        hosts.gather(b"")  # Host 0 holds the store, so it waits for all to have read it.
    except BaseException as error:
        hosts.leave(str(error) or f"it was interrupted. {RESUME}")
        raise
    finally:
        _connected.pop().closed.set()


class Hosts:
    """The hosts of one search: by default, this one alone."""

    index, count = 0, 1

    def check(self) -> None:
        """Raises if another host is lost."""

    def gather(self, message: bytes) -> list[bytes]:
        """Each host's message, in host order."""
        return [message]

    def gather_json(self, value: Any) -> list[Any]:
        own = json.dumps(value, default=lambda array: array.tolist())  # NumPy's, or JAX's.
        return [json.loads(text) for text in self.gather(own.encode())]

    def check_agree(self, own: dict[str, Any], what: str = "data") -> None:
        """Raises on every host if any has other values than host 0."""
        first, *others = self.gather_json(own)
        for index, theirs in enumerate(others, 1):
            if differences := ", ".join(key for key in first if theirs.get(key) != first[key]):
                raise RunError(
                    f"Host {index} has other {what} or settings than host 0: {differences}."
                )

    def from_first(self, work: Callable[[], Any]) -> Any:
        """Does `work` on host 0 alone, and gives its JSON result to all."""
        return self.gather_json(work() if self.index == 0 else None)[0]


ALONE = Hosts()


class _SeveralHosts(Hosts):
    """Hosts that exchange bytes through the store of `jax.distributed`."""

    def __init__(self) -> None:
        from orbax.checkpoint import multihost  # JAX itself has no public name for its store.

        self.index, self.count = jax.process_index(), jax.process_count()
        self.closed = threading.Event()
        self._store: Any = multihost.get_jax_distributed_client()
        self._prefix, self._rounds = f"liquidjax/{next(_connections)}", itertools.count()
        self._lost: str | None = None
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def check(self) -> None:
        if self._lost is not None:
            raise RunError(self._lost)

    def gather(self, message: bytes) -> list[bytes]:
        round_ = next(self._rounds)
        chunks = [message[i : i + _CHUNK] for i in range(0, len(message), _CHUNK)]
        for part, chunk in enumerate([str(len(chunks)).encode(), *chunks]):
            self._store.key_value_set_bytes(f"{self._prefix}/{round_}/{self.index}/{part}", chunk)

        def read(host: int) -> bytes:
            key = f"{self._prefix}/{round_}/{host}"
            parts = range(1, int(self._wait_for(f"{key}/0")) + 1)
            return b"".join(self._wait_for(f"{key}/{part}") for part in parts)

        messages = [read(host) for host in range(self.count)]
        if round_ and self.index == 0:  # A host that has sent this round has read the last.
            self._store.key_value_delete(f"{self._prefix}/{round_ - 1}/")
        return messages

    def leave(self, reason: str) -> None:
        self.closed.set()
        self._watcher.join()
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self._post(f"left: {self._lost or f'Host {self.index} stopped: {reason}'}")
        if self.index == 0:
            time.sleep(2)  # The store goes with this process, so let the others read why.

    def _wait_for(self, key: str) -> bytes:
        while True:
            self.check()
            try:
                return self._store.blocking_key_value_get_bytes(key, 500)
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise RunError(f"Host 0 cannot be reached. {RESUME}") from error

    def _post(self, state: str) -> None:
        self._store.key_value_set(f"{self._prefix}/pulse/{self.index}", state, allow_overwrite=True)

    def _watch(self) -> None:
        # A host that has not come yet may still be reading its data; JAX's own heartbeat covers it.
        heard: dict[str, tuple[str, float]] = {}
        for beat in itertools.count():
            try:
                self._post(str(beat))
                pulses = self._store.key_value_dir_get(f"{self._prefix}/pulse/")
            except jax.errors.JaxRuntimeError:
                self._lost = f"Host 0 cannot be reached. {RESUME}"
                return
            for key, state in pulses:
                if state.startswith("left: "):
                    self._lost = state.removeprefix("left: ")
                elif key not in heard or heard[key][0] != state:
                    heard[key] = (state, time.monotonic())
                elif time.monotonic() - heard[key][1] > SILENCE_SECONDS:
                    self._lost = f"Host {key.rpartition('/')[2]} stopped answering. {RESUME}"
            if self._lost or self.closed.wait(0.5):
                return
