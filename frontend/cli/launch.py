"""`camshaft launch`, which prints each rank's device and shard, checks the fit, and serves."""

import os
from typing import Any

import click

from camshaft.config import EngineConfig
from camshaft.errors import ConfigError
from camshaft.frontend.cli.daemon import SERVING, joins_cluster, read_settings, serve, start
from camshaft.frontend.cli.terminal import printable
from camshaft.frontend.cli.vllm_syntax import VllmCommand
from camshaft.protocol.model_config import ModelConfig
from camshaft.protocol.sharding import Shard, threads_for
from camshaft.protocol.weight_memory import check_weights_fit, weight_bytes_by_rank
from camshaft.system.gpus import find_gpus, free_bytes


@click.command(cls=VllmCommand, params=list(SERVING))
@click.option(
    "--devices", metavar="0,1", help="The GPUs to use, one for each rank of each replica."
)
@click.option("--daemon", is_flag=True, help="Serve in the background.")
@click.option("--dry-run", is_flag=True, help="Only check and print the plan. Fetches no weights.")
@click.pass_context
def launch(
    context: click.Context, /, devices: str | None, daemon: bool, dry_run: bool, **flags: Any
) -> None:
    """Serve --data-parallel-size replicas of MODEL, each over --tensor-parallel-size devices."""
    from camshaft.frontend.model.loading import find_model

    if devices is not None:
        _choose_gpus(devices, flags)
    config = read_settings(flags).engine
    if not config.model or len(flags["model"]) > 1 or flags["models"]:
        raise click.UsageError("Give one MODEL. `serve` and `start` take several.")
    found = find_model(config, with_weights=False).start
    weights = weight_bytes_by_rank(found)
    replicas = flags["data_parallel_size"]
    if joins_cluster(flags):
        device_names = ["a node of the Ray cluster"] * config.tensor_parallel_size
    else:
        device_names = _describe_devices(config, replicas)
    if replicas > 1:
        click.echo(f"{replicas} replicas, each like this one:")
    for rank in range(config.tensor_parallel_size):
        parts = _describe_shard(Shard(rank, config.tensor_parallel_size), found.model.shape)
        share = f"{weights[rank] / 1e6:,.0f} MB of weights ({weights[rank] / sum(weights):.0%})"
        click.echo(printable(f"rank {rank} on {device_names[rank]}: {share}; {parts}"))
    if not joins_cluster(flags):  # or each node checks for itself
        check_weights_fit(config, weights * replicas)
    if not dry_run:
        # `camshaft restart` will need a command line that `serve` can read.
        placed = ["--device=cuda", f"-tp={config.tensor_parallel_size}"] if devices else []
        assert isinstance(context.command, VllmCommand)
        own = "--devices", "--daemon"
        flags["words"] = context.command.merge(flags["words"], placed, without=own)
        context.invoke(start if daemon else serve, **flags)


def _choose_gpus(devices: str, flags: dict[str, Any]) -> None:
    """Apply --devices, by narrowing CUDA_VISIBLE_DEVICES and updating `flags`."""
    numbers = [number.strip() for number in devices.split(",")]
    if not all(number.isdecimal() for number in numbers) or len(set(numbers)) < len(numbers):
        raise click.UsageError("--devices takes different GPU numbers, such as 0,1.")
    if joins_cluster(flags):
        raise click.UsageError("Ray chooses the GPUs of a cluster. Leave --devices out.")
    ranks, spare = divmod(len(numbers), flags["data_parallel_size"])
    if spare or flags["tensor_parallel_size"] not in (None, ranks) or flags["device"] == "cpu":
        raise click.UsageError("--devices must name one GPU for each rank.")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:  # stay within those
        names = dict(enumerate(filter(None, visible.split(","))))
        if not all(int(number) in names for number in numbers):
            raise ConfigError(
                f"--devices counts among CUDA_VISIBLE_DEVICES, which has {len(names)}."
            )
        numbers = [names[int(number)] for number in numbers]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(numbers)
    flags.update(device="cuda", tensor_parallel_size=ranks)


def _describe_devices(config: EngineConfig, replicas: int) -> list[str]:
    if config.device == "cpu":
        return [f"the CPU, threads: {threads_for(config, replicas)}"] * config.tensor_parallel_size
    gpus = find_gpus(config.tensor_parallel_size * replicas)
    free = free_bytes(gpus)
    return [f"GPU {n} ({gpu.name}, {free[n] / 1e9:.1f} GB free)" for n, gpu in enumerate(gpus)]


def _describe_shard(shard: Shard, shape: ModelConfig) -> str:
    """Describe the slices that a rank holds, taking each from the first layer that has it."""
    parts: dict[str, range] = {}
    mixers = [layer.mixer.slices(shard) for layer in shape.layers]
    for slices in mixers + [layer.feed_forward.slices(shard) for layer in shape.layers]:
        for name, part in slices.items():
            parts.setdefault(name, part)
    parts["vocabulary"] = shard.part(shape.vocab_size)
    return ", ".join(f"{name} {part[0]}-{part[-1]}" for name, part in parts.items())
