"""Reads a sentence-transformers folder: the modules that follow the model, and its prompts."""

import re
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from camshaft.errors import ModelError
from camshaft.frontend.model.families.options import Unsupported, refuse_unless
from camshaft.frontend.model.files import ModelFiles
from camshaft.protocol.model_config import ProjectionConfig, Size

Content = TypeVar("Content")

SENTENCE_FILES = ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"]
# Each mode has a flag of its own in older files, and a name in newer ones.
_MODE_OF_FLAG = {
    **{"cls_token": "cls", "lasttoken": "lasttoken", "max_tokens": "max", "mean_tokens": "mean"},
    **{"mean_sqrt_len_tokens": "mean_sqrt_len_tokens", "weightedmean_tokens": "weightedmean"},
}
_OUR_MODES = {
    **{"cls": "cls", "lasttoken": "last", "max": "max", "mean": "mean"},
    "mean_sqrt_len_tokens": "mean_sqrt_len",
}


class _Module(Struct):
    type: str
    path: Annotated[str, Meta(pattern=r"\A(\w[\w.-]*)?\Z")]  # a folder in the model's own

    @property
    def kind(self) -> str:
        """Its class's name. The package that holds it differs between versions."""
        return re.sub(r"^sentence_transformers\..*\.", "", self.type)


class _Dense(Struct):
    out_features: Size
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False


class _Transformer(Struct):
    max_seq_length: Size | None = None
    do_lower_case: bool = False


class SentenceSettings(Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Size | None = None
    activation_fn: str | None = None  # a cross-encoder's


class SentenceModules(NamedTuple):
    mode: str | None  # None without a Pooling module
    projections: tuple[ProjectionConfig, ...]
    normalizes: bool
    max_length: int | None
    lowercases: bool
    settings: SentenceSettings


def has_pooling_module(files: ModelFiles) -> bool:
    return any(module.kind == "Pooling" for module in _list_modules(files))


def read_modules(files: ModelFiles) -> SentenceModules:
    """It works for a folder that has none of these files too."""
    modules, mode = _list_modules(files), None
    settings = _read(files, "config_sentence_transformers.json", SentenceSettings)
    kinds = " ".join(module.kind for module in modules)
    if not re.fullmatch("(Transformer( Pooling( Dense)*( Normalize)?)?)?", kinds):
        raise Unsupported(
            f"its modules are {kinds!r}. Use a model with Transformer and Pooling, and then any "
            "Dense and Normalize."
        )
    if modules and modules[0].path:
        raise Unsupported(f"its Transformer is in {modules[0].path}. Move those files up a level.")
    projections = []
    for module in modules:
        if module.kind == "Pooling":
            mode = _read_mode(_read_config(files, module, dict[str, Any]), settings)
        elif module.kind == "Dense":
            projections.append(_read_dense(module.path, _read_config(files, module, _Dense)))
    transformer = _read(files, "sentence_bert_config.json", _Transformer)
    return SentenceModules(
        mode,
        tuple(projections),
        normalizes=kinds.endswith("Normalize"),
        max_length=transformer.max_seq_length,
        lowercases=transformer.do_lower_case,
        settings=settings,
    )


def _list_modules(files: ModelFiles) -> list[_Module]:
    return _read(files, "modules.json", list[_Module], if_missing="[]")


def _read_mode(config: dict[str, Any], settings: SentenceSettings) -> str:
    if any(settings.prompts.values()):
        refuse_unless(config, include_prompt=(True,))
    flagged = [mode for flag, mode in _MODE_OF_FLAG.items() if config.get(f"pooling_mode_{flag}")]
    modes = config.get("pooling_mode") or flagged or "mean"
    mode = modes[0] if isinstance(modes, list) and len(modes) == 1 else modes
    refuse_unless({"pooling_mode": mode}, pooling_mode=tuple(_OUR_MODES))
    return _OUR_MODES[str(mode)]


def _read_dense(folder: str, dense: _Dense) -> ProjectionConfig:
    activation = dense.activation_function.rpartition(".")[2]
    given = {"activation_function": activation, "use_residual": dense.use_residual}
    refuse_unless(given, activation_function=("Tanh", "Identity"), use_residual=(False,))
    # The slash tells `ModelFiles` that its tensors are in a file of that folder.
    return ProjectionConfig(
        f"{folder}/linear", dense.out_features, dense.bias, activation == "Tanh"
    )


def _read_config(files: ModelFiles, module: _Module, kind: type[Content]) -> Content:
    files.fetch([name := f"{module.path or '.'}/config.json"])
    return _read(files, name, kind)


def _read(files: ModelFiles, name: str, kind: type[Content], if_missing: str = "{}") -> Content:
    try:
        return msgspec.convert(files.read_any_json(name, if_missing), kind)
    except msgspec.ValidationError as error:
        raise ModelError(f"{name} of {files.name} is not valid: {error}") from None
