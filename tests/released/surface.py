"""Describes the public surface of whichever Camshaft is on the path.

To record a release, check it out beside this one and run, from this checkout:

    PYTHONPATH=../release:. python -P tests/released/surface.py tests/released/COMMIT
"""

import dataclasses
import enum
import inspect
import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

import click
import msgspec

import camshaft
import camshaft.ray
from camshaft.config import EngineConfig
from camshaft.frontend.cli import main
from tests.support.models import save_scripted_model
from tests.support.processes import CAMSHAFT, run
from tests.support.servers import Server

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
ROUTES = {  # and a body, for those that take one
    "/v1/chat/completions": CHAT | {"logprobs": True, "top_logprobs": 1, "return_token_ids": True},
    "/v1/completions": {"prompt": ">", "logprobs": 1, "echo": True, "return_token_ids": True},
    "/v1/models": None,
    "/v1/models/tiny": None,
    "/tokenize": {"prompt": "Hi", "return_token_strs": True},
    "/detokenize": {"tokens": [70]},
    "/health": None,
    "/metrics": None,
    "/version": None,
}
BATCH = [
    {"custom_id": "text", "url": "/v1/completions", "body": {"prompt": ">", "temperature": 0}},
    {"custom_id": "chat", "url": "/v1/chat/completions", "body": CHAT | {"seed": 1}},
    {"custom_id": "refused", "url": "/v1/completions", "body": {"prompt": ">", "top_p": 0}},
    {"custom_id": "no body", "url": "/v1/completions"},
]


def describe_names():
    """A fact for each name, base class, field, parameter and default, as one line of text."""
    public = {name: getattr(camshaft, name) for name in camshaft.__all__}
    public |= {f"ray.{name}": getattr(camshaft.ray, name) for name in camshaft.ray.__all__}
    for name, thing in public.items():
        yield f"{name} in {thing.__module__}" if inspect.isclass(thing) else name
        if inspect.isclass(thing) and issubclass(thing, enum.Enum):
            yield from (f"{name}.{member.name} = {member.value}" for member in thing)
        elif inspect.isclass(thing):
            yield from _describe_class(name, thing)
        else:
            yield from _describe_parameters(name, thing)


def _describe_class(name, cls):
    if issubclass(cls, Exception):
        yield from (f"{name} is a {base.__name__}" for base in cls.__mro__[1:-1])
    fields = {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    yield from (f"{name}.{field}" for field in fields)
    for attribute, member in inspect.getmembers(cls):
        is_ours = str(getattr(member, "__module__", "")).startswith("camshaft")
        is_public = attribute in ("__init__", "__enter__", "__aenter__") or attribute[0] != "_"
        if is_public and (isinstance(member, property) or (is_ours and inspect.isroutine(member))):
            yield f"{name}.{attribute}"
            if not isinstance(member, property):
                yield from _describe_parameters(f"{name}.{attribute}", member)


def _describe_parameters(name, function):
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    yield f"{name} is {'async' if is_async else 'blocking'}"
    parameters = inspect.signature(function).parameters.values()
    yield f"{name} requires {[p.name for p in parameters if _is_required(p)]}"
    for place, parameter in enumerate(parameters):
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"{name} takes {parameter.name}{default}"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {parameter.name} at {place}"


def _is_required(parameter):
    return parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD


def describe_settings():
    for definition, schema in msgspec.json.schema(EngineConfig)["$defs"].items():
        for name, field in schema["properties"].items():
            yield f"{definition}.{name} = {field.get('default')!r}"
            for value in field.get("anyOf", [field])[0].get("enum", ()):
                yield f"{definition}.{name} may be {value}"


def describe_flags():
    for name, command in main.commands.items():
        yield name
        for option in command.params:
            if isinstance(option, click.Option):
                values = 0 if option.is_flag else option.nargs
                for flag in (*option.opts, *option.secondary_opts):
                    yield f"{name} {flag} takes {values}"
                yield from (f"{name} reads {variable}" for variable in option.envvar or ())
                for choice in getattr(option.type, "choices", ()):
                    yield f"{name} {option.opts[0]} may be {choice}"


def describe_server(server):
    """Routes and the fields of their answers, metrics and their labels, and `status --json`."""
    for path, body in ROUTES.items():
        answer = server.request(path, body)
        yield f"{'POST' if body else 'GET'} {path} is {answer.status}"
        if answer.body.startswith(b"{"):
            yield from _describe_fields(f"{path} has ", answer.json())
    yield from _describe_fields("an error has ", server.complete(prompt="").json())
    for sample in server.samples():
        if not sample.name.endswith("_created"):  # the client library's own
            yield f"metric {sample.name} by {sorted(sample.labels)}"
    status = run(CAMSHAFT, "status", "--json", "--name", server.name).stdout
    yield from _describe_fields("status has ", json.loads(status))


def _describe_fields(prefix, value):
    if isinstance(value, list):
        for each in value:
            yield from _describe_fields(prefix, each)
    elif isinstance(value, dict):
        for name, each in value.items():
            yield f"{prefix}{name}"
            if name != "top_logprobs":  # its keys are tokens
                yield from _describe_fields(f"{prefix}{name}.", each)


def describe(server):
    return {*describe_names(), *describe_settings(), *describe_flags(), *describe_server(server)}


def make_objects(llm):
    """What users keep in their own caches and hand to their own process pools."""
    shape = camshaft.StructuredOutputsParams(choice=["xEND"])
    params = camshaft.SamplingParams(temperature=0, logprobs=1, prompt_logprobs=0, stop=["!"])
    [result] = llm.generate("a>", params)
    result.request_id, result.metrics = "id", camshaft.RequestMetrics(0.1, 0.2, 0.3)
    for entry in filter(None, result.prompt_logprobs + result.outputs[0].logprobs):
        for score in entry.values():
            score.logprob = round(score.logprob, 2)  # the last digits depend on the CPU
    return [params, camshaft.SamplingParams(structured_outputs=shape), result]


def record(folder, scratch):
    os.environ.update(CAMSHAFT_RUNTIME_DIR=str(scratch), CUDA_VISIBLE_DEVICES="")
    folder.mkdir()
    model = save_scripted_model(scratch / "model")
    with Server(model, "--served-model-name", "tiny") as server:
        (folder / "surface.txt").write_text("".join(f"{f}\n" for f in sorted(describe(server))))
        lines, results = folder / "batch_input.jsonl", folder / "batch_output.jsonl"
        lines.write_text("".join(json.dumps(line) + "\n" for line in BATCH))
        run(CAMSHAFT, "run-batch", "--name", server.name, "-i", lines, "-o", results, check=True)
        with camshaft.connect(server.name) as llm:
            (folder / "objects.pickle").write_bytes(pickle.dumps(make_objects(llm)))


if __name__ == "__main__":
    print(f"Recording {Path(camshaft.__file__).parent}")
    with tempfile.TemporaryDirectory() as temporary:
        record(Path(sys.argv[1]), Path(temporary))
