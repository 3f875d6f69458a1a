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
from tests.support.agent_model import LOOK, save_agent_model
from tests.support.models import save_scripted_model
from tests.support.processes import CAMSHAFT, run
from tests.support.sentence_models import save_body, save_embedder
from tests.support.servers import Server, until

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
ASK = [{"role": "user", "content": "Hi?"}]  # the agent model thinks, answers and calls a tool
AGENT_ROUTES = {
    "/v1/chat/completions": {"messages": ASK, "tools": [{"type": "function", "function": LOOK}]},
    "/v1/responses": {"input": ASK, "tools": [{"type": "function", **LOOK}]},
    "/v1/messages": {
        **{"messages": ASK, "max_tokens": 50},
        "tools": [{"name": "look", "input_schema": LOOK["parameters"]}],
    },
}
RERANK, SCORE = {"query": "a", "documents": ["b", "c"]}, {"text_1": "a", "text_2": ["b", "c"]}
RERANKER_ROUTES = dict.fromkeys(["/v1/rerank", "/v2/rerank", "/rerank"], RERANK)
RERANKER_ROUTES |= dict.fromkeys(["/v1/score", "/score"], SCORE)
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
        yield from _describe_route(server, path, body)
    yield from _describe_fields("an error has ", server.complete(prompt="").json())
    for sample in server.samples():
        if not sample.name.endswith("_created"):  # the client library's own
            yield f"metric {sample.name} by {sorted(sample.labels)}"
    status = run(CAMSHAFT, "status", "--json", "--name", server.name).stdout
    yield from _describe_fields("status has ", json.loads(status))


def describe_dialects(agent_server):
    """Whole and streamed answers with a thought and a call, and stored responses."""
    for path, body in AGENT_ROUTES.items():
        body = body | {"model": "tiny", "temperature": 0}
        yield from _describe_route(agent_server, path, body)
        stream = agent_server.request(path, body | {"stream": True})
        for event in stream.events() if "chat" in path else stream.named_events():
            yield from _describe_fields(f"{path} streams {event.get('type', 'chunk')} with ", event)
        refusal = agent_server.request(path, body | {"temperature": -1}).json()
        yield from _describe_fields(f"an error of {path} has ", refusal)
    yield from _describe_route(agent_server, "/v1/messages/count_tokens", {"messages": ASK})
    id = agent_server.request("/v1/responses", {"input": ".", "temperature": 0}).json()["id"]
    for method in ("GET", "DELETE"):
        yield from _describe_route(agent_server, "/v1/responses/{}", id=id, method=method)


def describe_storage(server):
    """Files and batches, and `batches --json`."""
    content = json.dumps(BATCH[0] | {"method": "POST"}).encode()
    file = server.openai.files.create(file=("lines.jsonl", content), purpose="batch").id
    body = {"input_file_id": file, "endpoint": "/v1/completions", "completion_window": "24h"}
    yield from _describe_route(server, "/v1/batches", body)
    batch = server.request("/v1/batches", body).json()["id"]
    until(lambda: server.request(f"/v1/batches/{batch}").json()["status"] == "completed")
    for path, id in {"/v1/batches/{}": batch, "/v1/files/{}": file}.items():
        yield from _describe_route(server, path, id=id)
        yield from _describe_route(server, path.removesuffix("/{}"))
    yield from _describe_route(server, "/v1/batches/{}/cancel", id=batch, method="POST")
    yield from _describe_route(server, "/v1/files/{}/content", id=file)
    yield from _describe_route(server, "/v1/files/{}", id=file, method="DELETE")
    listed = run(CAMSHAFT, "batches", "--json", "--name", server.name).stdout
    yield from _describe_fields("batches has ", json.loads(listed))


def describe_pooling(embedder, reranker):
    with Server(embedder) as server:
        yield from _describe_route(server, "/v1/embeddings", {"input": ["a", "b"]})
    with Server(reranker) as server:
        for path, body in RERANKER_ROUTES.items():
            yield from _describe_route(server, path, body)


def _describe_route(server, path, body=None, id="", method=None):
    answer = server.request(path.format(id), body, method=method)
    yield f"{method or ('POST' if body else 'GET')} {path} is {answer.status}"
    if answer.body.startswith(b"{"):
        yield from _describe_fields(f"{path} has ", answer.json())


def _describe_fields(prefix, value):
    if isinstance(value, list):
        for each in value:
            yield from _describe_fields(prefix, each)
    elif isinstance(value, dict):
        for name, each in value.items():
            yield f"{prefix}{name}"
            if name != "top_logprobs":  # its keys are tokens
                yield from _describe_fields(f"{prefix}{name}.", each)


def describe(server, agent_server, embedder, reranker):
    """`server` has the scripted model. The last two are folders."""
    return {
        *describe_names(),
        *describe_settings(),
        *describe_flags(),
        *describe_server(server),
        *describe_dialects(agent_server),
        *describe_storage(server),
        *describe_pooling(embedder, reranker),
    }


def make_objects(llm):
    """What users keep in their own caches and hand to their own process pools."""
    shape = camshaft.StructuredOutputsParams(choice=["xEND"])
    params = camshaft.SamplingParams(temperature=0, logprobs=1, prompt_logprobs=0, stop=["!"])
    [result] = llm.generate("a>", params)
    result.request_id, result.metrics = "id", camshaft.RequestMetrics(0.1, 0.2, 0.3)
    for entry in filter(None, result.prompt_logprobs + result.outputs[0].logprobs):
        for score in entry.values():
            score.logprob = round(score.logprob, 2)  # the last digits depend on the CPU
    return [  # a release's objects are the first of these, so add new kinds at the end
        params,
        camshaft.SamplingParams(structured_outputs=shape),
        result,
        camshaft.PoolingParams(dimensions=2, truncate_prompt_tokens=-1),
        camshaft.EmbeddingRequestOutput("id", camshaft.EmbeddingOutput([0.6, 0.8]), [1, 2]),
        camshaft.ScoringRequestOutput("id", camshaft.ScoringOutput(0.5), [1, 2]),
        camshaft.ToolCall("id", "look", "{}"),
    ]


def record(folder, scratch):
    os.environ.update(CAMSHAFT_RUNTIME_DIR=str(scratch), XDG_STATE_HOME=str(scratch))
    os.environ.update(CUDA_VISIBLE_DEVICES="")
    folder.mkdir()
    model = save_scripted_model(scratch / "model")
    embedder = save_embedder(scratch / "embedder")
    reranker = save_body(scratch / "reranker", is_reranker=True)
    with (
        Server(model, "--served-model-name", "tiny") as server,
        Server(save_agent_model(scratch / "agent"), "--served-model-name", "tiny") as agent_server,
    ):
        facts = sorted(describe(server, agent_server, embedder, reranker))
        (folder / "surface.txt").write_text("".join(f"{fact}\n" for fact in facts))
        lines, results = folder / "batch_input.jsonl", folder / "batch_output.jsonl"
        lines.write_text("".join(json.dumps(line) + "\n" for line in BATCH))
        run(CAMSHAFT, "run-batch", "--name", server.name, "-i", lines, "-o", results, check=True)
        with camshaft.connect(server.name) as llm:
            (folder / "objects.pickle").write_bytes(pickle.dumps(make_objects(llm)))


if __name__ == "__main__":
    print(f"Recording {Path(camshaft.__file__).parent}")
    with tempfile.TemporaryDirectory() as temporary:
        record(Path(sys.argv[1]), Path(temporary))
