"""torchrun across two network namespaces, which stand for two machines. It needs root."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from beamwright import LLM
from beamwright.launch.workspace import is_alive
from tests.launch.serving import CONTEXT, ENDLESS
from tests.support.server import START_SECONDS, wait_until
from tests.support.tiny_models import save_tiny_model

pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and ip"),
]
NAMES = [f"beamwright-{os.getpid()}-{number}" for number in (0, 1)]
ASKED = {"max_tokens": 12, "beam_width": 3, "exclude_input_in_output": True}


def on(machine, *command):
    return ["ip", "netns", "exec", NAMES[machine], *command]


@contextmanager
def network():
    with ExitStack() as stack:
        for name in NAMES:
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        pair = f"ip link add wire type veth peer name wire netns {NAMES[1]}"
        subprocess.run(on(0, *pair.split()), check=True)
        for machine in (0, 1):
            address = f"address add 10.77.0.{machine + 1}/24 dev wire"
            for words in (address, "link set wire up", "link set lo up"):
                subprocess.run(on(machine, "ip", *words.split()), check=True)
        yield


@pytest.fixture
def machines(tmp_path):
    """The model, each machine's torchrun, and all the processes that those started."""
    folder, log = save_tiny_model(tmp_path, max_position_embeddings=CONTEXT), tmp_path / "log"
    serve = f"-m beamwright.cli serve --model={folder} --tensor-parallel-size=4 --no-openai"
    serve += f" --dtype=float32 --kv-cache-tokens={CONTEXT} --step-timeout-seconds=10"
    torchrun = "-m torch.distributed.run --nnodes=2 --nproc-per-node=2 --master-addr=10.77.0.1"
    with network(), log.open("w") as output:
        commands = (f"{torchrun} --node-rank={number} {serve}".split() for number in (0, 1))
        agents = [
            psutil.Popen(on(number, sys.executable, *command), stdout=output, stderr=output)
            for number, command in enumerate(commands)
        ]
        try:
            wait_until(lambda: "Try it:" in log.read_text() or agents[0].poll(), START_SECONDS)
            yield folder, agents, [each for one in agents for each in one.children(recursive=True)]
        finally:
            print(log.read_text())
            for agent in agents:
                with suppress(psutil.NoSuchProcess):
                    for process in (*agent.children(recursive=True), agent):
                        process.kill()
                agent.wait()


def post(route, **fields):
    url, body = f"127.0.0.1:8000/v2/models/{route}", json.dumps({"text_input": "Hi", **fields})
    return subprocess.Popen(on(0, "curl", "-sN", url, "-d", body), stdout=subprocess.PIPE)


def test_four_ranks_answer_as_one_and_stop_in_order(machines):
    folder, agents, processes = machines
    with LLM(folder, dtype="float32", kv_cache_tokens=512) as alone:
        expected = [beam.text for beam in alone.generate("Hi", **ASKED).sequences]
    answer, _ = post("ensemble/generate", **ASKED).communicate()
    assert json.loads(answer)["text_output"] == expected
    agents[0].terminate()
    assert agents[1].wait(120) == 0
    wait_until(lambda: not any(map(is_alive, processes)))


def test_a_machine_that_vanishes_fails_open_requests_and_leaves_no_process(machines):
    _, agents, processes = machines
    with post("tensorrt_llm_bls/generate_stream", stream=True, **ENDLESS) as stream:
        assert b"text_output" in stream.stdout.readline()
        subprocess.run(on(1, "ip", "link", "set", "wire", "down"), check=True)
        assert b"The engine has stopped" in stream.communicate(timeout=60)[0]
    wait_until(lambda: not any(map(is_alive, processes)), 60)
    assert agents[0].wait(120) == 1
