"""`camshaft check`, which tries this machine out and prints a report for a bug tracker."""

import platform
import shutil
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import click

from camshaft import __version__
from camshaft.device_choice import choose_device
from camshaft.errors import CamshaftError
from camshaft.frontend import checkup
from camshaft.frontend.checkup import Workload
from camshaft.frontend.cli.options import ENGINE_OPTIONS, take_given
from camshaft.frontend.cli.terminal import printable
from camshaft.protocol.self_checks import load_findings, records_folder
from camshaft.system.gpus import describe_driver, find_gpus
from camshaft.system.machine import available_memory, describe_cpu, usable_cores

Line = tuple[str, bool | None, str]  # what was tried, whether it passed, and what was found

_FLAGS = "device", "tensor_parallel_size", "dtype", "num_threads"
_OPTIONS = [option for option in ENGINE_OPTIONS if option.name in _FLAGS]
_LIBRARIES = "torch", "triton", "numba", "numpy"
_LARGEST_ERROR = 0.03
_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"


def _model(model_type: str, *sizes: int, **others: Any) -> dict[str, Any]:
    common = {
        "model_type": model_type,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": True,
    }
    return common | dict(zip(_SIZES.split(), sizes, strict=True)) | others


COMPARED_TOKENS = 300
COMPARED_MODELS = {
    "a dense model": _model("llama", 4096, 512, 1024, 2, 8, num_key_value_heads=2),
    "recurrent layers and experts": _model(
        "qwen3_5_moe_text",
        *(4096, 512, 512, 4, 8),
        num_key_value_heads=2,
        linear_num_key_heads=4,
        linear_num_value_heads=8,
        num_experts=8,
        num_experts_per_tok=4,
        moe_intermediate_size=256,
        shared_expert_intermediate_size=256,
    ),
}
WORKLOADS = {  # the shapes of SmolLM2-135M and of Qwen3-0.6B
    "cpu": Workload(
        _model("llama", 49152, 576, 1536, 30, 9, num_key_value_heads=3),
        *((128, 64), (32, 8), [(128, 64)] * 32),
    ),
    "cuda": Workload(
        _model("qwen3", 151936, 1024, 3072, 28, 16, num_key_value_heads=8, head_dim=128),
        *((128, 1024), (64, 16), [(512, 512)] * 256),
    ),
}


@click.command(params=list(_OPTIONS))
@click.pass_context
def check(context: click.Context, /, **flags: Any) -> None:
    """Check the kernels, the speed and the promises on this machine, and print a report.

    It uses made-up weights, takes a minute or two, and neither downloads nor sends anything.
    """
    settings = take_given(flags, list(_OPTIONS))
    settings["device"] = choose_device(settings)["device"]
    for name, value in _describe_machine(settings):
        click.echo(printable(f"{name}: {value}"))
    click.echo()
    has_failed = False
    for trial in (_compare, _measure, _keep_answers):
        for name, passed, found in _reporting_errors(trial, settings):
            verdict = {True: "ok", False: "FAILED", None: ""}[passed]
            click.echo(f"{verdict:7}{name}: {printable(found)}")
            has_failed |= passed is False
    context.exit(int(has_failed))


def _describe_machine(settings: dict[str, Any]) -> Iterator[tuple[str, str]]:
    installed = {each.name: each.version for each in metadata.distributions()}
    libraries = (f"{name} {installed[name]}" for name in _LIBRARIES if name in installed)
    yield "Camshaft", ", ".join([__version__, f"Python {platform.python_version()}", *libraries])
    yield "System", f"{platform.platform()}, {available_memory() / 1e9:.0f} GB of memory free"
    yield "CPU", f"{describe_cpu()}, {usable_cores()} usable cores"
    if settings["device"] == "cuda":
        for gpu in find_gpus(settings.get("tensor_parallel_size", 1)):
            major, minor = gpu.capability
            yield "GPU", f"{gpu.name}, sm_{major}{minor}, {gpu.total_bytes / 1e9:.0f} GB"
        yield "Driver", describe_driver()
    yield "Settings", ", ".join(f"{name}={value}" for name, value in settings.items())


def _reporting_errors(
    trial: Callable[[dict[str, Any]], Iterator[Line]], settings: dict[str, Any]
) -> Iterator[Line]:
    try:
        yield from trial(settings)
    except CamshaftError as error:
        yield "the engine", False, str(error)


def _compare(settings: dict[str, Any]) -> Iterator[Line]:
    records = records_folder() if settings["device"] == "cuda" else None
    if records:  # so that these models, and then the user's own, are checked afresh
        shutil.rmtree(records, ignore_errors=True)
    for name, model in COMPARED_MODELS.items():
        error = checkup.error_against_reference(model, COMPARED_TOKENS, **settings)
        found = f"90% of logprobs are within {error:.2%} of their range from the reference's"
        yield name, error < _LARGEST_ERROR, found
    all_findings = [load_findings(each) for each in records.glob("*.json")] if records else []
    failures = {name: why for each in all_findings for name, why in each.failures.items()}
    if passed := {name for each in all_findings for name in each.passed} - failures.keys():
        yield "the GPU's self-check", True, ", ".join(sorted(passed))
    for name, why in failures.items():
        yield f"the GPU's self-check of {name}", False, why


def _measure(settings: dict[str, Any]) -> Iterator[Line]:
    workload = WORKLOADS[settings["device"]]
    with checkup.start(workload.model, **settings) as llm:
        checkup.throughput(llm, [(length, 2) for length, _ in workload.bulk[:4]])
        yield "one stream", None, f"{checkup.one_stream(llm, workload.stream):,.0f} tokens a second"
        rate = checkup.throughput(llm, workload.bulk)
        yield f"{len(workload.bulk)} requests", None, f"{rate:,.0f} output tokens a second"
        # These are timings on a machine that may be busy, so they get no verdict.
        yield "priority, against idle", None, str(checkup.priority(llm, workload, rate))


def _keep_answers(settings: dict[str, Any]) -> Iterator[Line]:
    workload = WORKLOADS[settings["device"]]
    with checkup.start(workload.model, batch_invariant=True, **settings) as llm:
        is_same = checkup.is_one_answer(llm, workload)
        yield "one answer", is_same, "the bits alone, in a crowd and from the prefix cache"
        is_same, pause = checkup.survives_a_kill(llm, workload.stream)
        yield "a crash loses nothing", is_same, f"a stream paused {pause:.1f} s for a killed worker"
