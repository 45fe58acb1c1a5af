"""One rank's process: `python -m tests.gpu.engines.rank ENGINE RANK RANKS STORE`."""

import datetime
import faulthandler
import sys
import time
import traceback
from importlib import import_module

import deep_ep
import torch
import torch.distributed as dist

# Longer than a kernel waits for a peer, so that its error comes first.
PATIENCE = datetime.timedelta(seconds=100)


def say(text):
    print(f"rank {dist.get_rank()}: {text}\n", end="", flush=True)


def name_of(make_layer, scenario):
    options = [f"{key}={value}" for key, value in make_layer.keywords.items()]
    arguments = ", ".join([*make_layer.args, *options])
    return f"{make_layer.func.__name__}({arguments}) {scenario.__name__}"


def check(results):
    # All calls are made before any comparison, so that a wrong sum leaves no peer waiting.
    for index, (batch, sums) in enumerate(list(results)):
        where = f"Result {index}, with {batch.sizes} tokens: {{}}".format
        torch.testing.assert_close(sums.cpu(), batch.expected, rtol=0, atol=0, msg=where)


def passes_on_every_rank(make_layer, scenario):
    faulthandler.dump_traceback_later(PATIENCE.total_seconds(), exit=True)
    name, start = name_of(make_layer, scenario), time.monotonic()
    try:
        check(scenario(make_layer()))
    except Exception:
        has_passed = False
        say(f"FAILED {name}\n{traceback.format_exc()}")
    else:
        has_passed = True
        say(f"passed {name} in {time.monotonic() - start:.1f} s")
    verdicts = [None] * dist.get_world_size()
    dist.all_gather_object(verdicts, has_passed)
    return all(verdicts)


def main(engine_name, rank, ranks, store):
    torch.cuda.set_device(0)
    torch.cuda.set_stream(torch.cuda.Stream())  # Neither engine works on the default stream.
    dist.init_process_group("gloo", store, PATIENCE, int(ranks), int(rank))
    say(f"deep_ep.Buffer is from {deep_ep.Buffer.__module__}")
    engine, failures = import_module(f".{engine_name}", __package__), 0
    for make_layer, scenarios in engine.CASES:
        for scenario in scenarios:
            if not passes_on_every_rank(make_layer, scenario):
                failures += 1
                engine.start_afresh()  # The old buffers may be stuck in the middle of a call.
    engine.shut_down()
    say(f"{failures} failures")
    dist.destroy_process_group()
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
