"""Several servers at once, for the disaggregated pipeline's tests and benchmark."""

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
