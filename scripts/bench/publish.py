"""Writes each benchmark's latest tables, the chart and the hardware into the manual."""

import os
import re
from importlib.metadata import version
from pathlib import Path

from scripts.bench.chart import draw_chart
from scripts.bench.harness import DTYPE, HAS_BFLOAT16, RESULTS, ROOT, latest_tables

PAGE = ROOT / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")
_SECTION = re.compile(r"<!-- bench (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    has = "with" if HAS_BFLOAT16 else "without"
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "numba"))
    cores, name = len(os.sched_getaffinity(0)), cpu.get("model name", os.uname().machine)
    return f"Measured in {DTYPE} on {cores} cores ({name}, {has} AVX-512 BF16), with {libraries}."


def refreshed(section: re.Match[str]) -> str:
    """A benchmark that has not been run here keeps the figures it has."""
    name = section[1]
    if name == "machine":
        body = describe_machine()
    elif (RESULTS / f"{name}.json").exists():
        body = "\n\n".join(table.markdown() for table in latest_tables(name))
    else:
        print(f"{name} has not been run, so its tables stay as they are.")
        return section[0]
    return f"<!-- bench {name} -->\n{body}\n\n<!-- end -->"


def main() -> None:
    if not any(RESULTS.glob("*.json")):
        raise SystemExit("There is nothing to publish. Run `make bench` first.")
    if (RESULTS / "serving.json").exists():
        CHART.write_text(draw_chart(latest_tables("serving")[0]))
    for page in filter(Path.exists, (PAGE, PAGE.with_name("quantization.md"))):
        page.write_text(_SECTION.sub(refreshed, page.read_text()))


if __name__ == "__main__":
    main()
