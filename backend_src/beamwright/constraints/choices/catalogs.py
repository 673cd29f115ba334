"""The server's catalogues by name. Each is loaded again when its file changes."""

import logging
import os
import reprlib
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from beamwright.constraints.choices.items import ItemReader
from beamwright.constraints.choices.trie import Choices, Trie
from beamwright.errors import ConfigError, InvalidRequestError

POLL_SECONDS = 1.0

CatalogSource = str | os.PathLike | Iterable[Any]
Stamp = tuple[int, ...] | None

logger = logging.getLogger(__name__)


@dataclass
class _WatchedFile:
    path: str
    read: Stamp
    seen: Stamp


class Catalogs:
    """A load swaps one whole catalogue for another, and a request holds on to the one it found."""

    def __init__(self, reader: ItemReader, sources: Mapping[str, CatalogSource]) -> None:
        self._reader = reader
        self._current: dict[str, Choices] = {}
        self._files: dict[str, _WatchedFile] = {}
        self._loading, self._closed = threading.Lock(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="catalogs", daemon=True)
        try:
            for name, source in sources.items():
                self.load(name, source)
        except BaseException:
            self.close()
            raise

    def find(self, name: str) -> Choices:
        if name not in self._current:
            known = ", ".join(list(self._current))
            allowed = (
                f"one of the catalogues {known}" if known else "a catalogue, and none is loaded"
            )
            raise InvalidRequestError.for_field("guided_decoding_guide", name, allowed)
        return self._current[name]

    def load(self, name: str, source: CatalogSource) -> str:
        """Returns its version."""
        if not (isinstance(name, str) and name):
            raise ConfigError(f"A catalogue's name is {reprlib.repr(name)}, but must be a text.")
        with self._loading:
            if isinstance(source, str | os.PathLike):
                stamp = _stamp(path := os.path.abspath(source))
                self._serve(name, self._build(name, path))
                self._files[name] = _WatchedFile(path, stamp, stamp)
                if self._watcher.ident is None:
                    self._watcher.start()
            else:
                self._serve(name, self._build(name, source))
                self._files.pop(name, None)
            return str(self._current[name].version)

    def close(self) -> None:
        self._closed.set()

    def _build(self, name: str, source: Any) -> Choices:
        is_file = isinstance(source, str)
        try:
            items = self._reader.read_file(source) if is_file else self._reader.read_list(source)
            catalog = Choices(trie := Trie(items), items.digest())
        except (OSError, ValueError, TypeError, MemoryError) as error:
            cause = str(getattr(error, "strerror", None) or error).rstrip(".")
            origin = f" from {source}" if is_file else ""
            raise ConfigError(f"Catalogue {name} cannot be loaded{origin}: {cause}.") from None
        if len(repeats := trie.repeats()):
            first = trie.node_items[trie.item_nodes[repeats[0]]]
            logger.warning(
                f"Catalogue {name} has duplicates: {len(repeats)} of its {len(trie)} items. Item "
                f"{repeats[0]} repeats item {first}, whose choice_index both have."
            )
        return catalog

    def _serve(self, name: str, catalog: Choices) -> None:
        self._current[name] = catalog
        logger.info(
            f"Catalogue {name} has {len(catalog.trie)} items, in version {catalog.version}."
        )

    def _watch(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            with self._loading:
                for name, file in self._files.items():
                    self._refresh(name, file)

    def _refresh(self, name: str, file: _WatchedFile) -> None:
        """A file that changed since the last look, or changes while it is read, is unfinished."""
        earlier, file.seen = file.seen, _stamp(file.path)
        if file.seen != earlier or file.seen == file.read:
            return
        file.read = file.seen
        try:
            catalog = self._build(name, file.path)
        except Exception as error:
            logger.error(f"{error} Version {self._current[name].version} stays in service.")
            return
        if _stamp(file.path) == file.read:
            self._serve(name, catalog)


def _stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
