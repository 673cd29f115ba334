"""What the tests of the disaggregated and multimodal pipelines share."""

import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager


@contextmanager
def started_together(*servers):
    """Takes `running_server(...)`s, and overlaps their starts and their ends."""
    stacks = [ExitStack() for _ in servers]
    with ThreadPoolExecutor(len(servers)) as pool:
        starts = list(map(pool.submit, (stack.enter_context for stack in stacks), servers))
        try:
            yield [start.result() for start in starts]
        finally:
            for start in starts:
                start.exception()
            list(pool.map(ExitStack.close, stacks))


def metric(server, model, label):
    """The value of a model's one series that has this label value."""
    with urllib.request.urlopen(f"http://{server.metrics_url}/metrics") as response:
        lines = response.read().decode().splitlines()
    (line,) = (each for each in lines if f'"{model}"' in each and f'_type="{label}"' in each)
    return float(line.split()[-1])
