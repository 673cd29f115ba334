"""What a launcher has started and made: processes, shared-memory regions and a folder."""

from pathlib import Path

import psutil

from beamwright.launch.janitor import SHARED_MEMORY
from beamwright.launch.workspace import is_alive


def words_of(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


class Footprint:
    """Holds the processes that the launcher has at this moment."""

    def __init__(self, launcher):
        self.processes = psutil.Process(launcher.pid).children(recursive=True)
        (repository,) = {w for w in self.words() if w.startswith("--model-repository=")}
        self.folder = Path(repository.partition("=")[2]).parent

    def words(self):
        return [word for process in self.processes for word in words_of(process)]

    def regions(self):
        return list(SHARED_MEMORY.glob(f"{self.folder.name}*"))

    def leftovers(self):
        folders = [self.folder] if self.folder.exists() else []
        return [*filter(is_alive, self.processes), *self.regions(), *folders]
