"""Reads a sentence-transformers folder: the modules that follow the model, and their settings.

Each struct lists every key that its file may have, with the values that are implemented. Anything
else could change the numbers, so it is refused.
"""

import re
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from camshaft.frontend.model.families.options import Fields, Unsupported, check_value, refuse_unless
from camshaft.frontend.model.files import ModelFiles
from camshaft.protocol.model_config import ProjectionConfig, Size

Content = TypeVar("Content")
TokenId = Annotated[int, Meta(ge=0)]

_SETTINGS_FILE = "config_sentence_transformers.json"
# Early versions named the Transformer's file after the model's family.
_TRANSFORMER_FILES = [f"sentence_{family}_config.json" for family in ("roberta", "xlm-roberta")]
# Each mode has a flag of its own in older files, and a name in newer ones.
_MODE_OF_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
}
_OUR_MODES = {
    "cls": "cls",
    "lasttoken": "last",
    "max": "max",
    "mean": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len",
}
# For each task, the model's output that a Transformer module takes, and the name that it gives it
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
# The modules that may follow a Transformer, by the model's type and the Transformer's task
_PIPELINES = {
    "SentenceTransformer": {"feature-extraction": "Pooling( Dense)*( Normalize)*"},
    "CrossEncoder": {
        "feature-extraction": "Pooling( Dense)+",
        "sequence-classification": "",
        "text-generation": "LogitScore",
    },
}
# These are arguments of transformers' `apply_chat_template`, and not variables of the template.
_TEMPLATE_ARGUMENTS = (
    *("chat_template", "continue_final_message", "sanitize_control_tokens", "tools"),
    *("max_length", "padding", "truncation"),
)


class _Strict(Struct, forbid_unknown_fields=True):
    pass


class _Module(_Strict):
    type: str
    path: Annotated[str, Meta(pattern=r"\A(\w[\w.-]*)?\Z")]  # a subfolder of the model's
    idx: Any = None
    name: Any = None
    kwargs: Any = None  # names of arguments that a caller may pass

    @property
    def kind(self) -> str:
        """Its class's name. The package that holds it differs between versions."""
        return re.sub(r"^sentence_transformers\..*\.", "", self.type)

    @property
    def config_file(self) -> str:
        return f"{self.path or '.'}/config.json"


class _Pooling(_Strict):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True
    embedding_dimension: Any = None
    word_embedding_dimension: Any = None


class _Normalize(_Strict):
    module_input_name: str = "sentence_embedding"
    module_output_name: str | None = None


class _Dense(_Normalize, kw_only=True):
    out_features: Size
    in_features: Any = None  # the shape of its weights is checked
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


class _LogitScore(_Strict):
    true_token_id: TokenId
    false_token_id: TokenId | None = None
    module_input_name: Literal["causal_logits"] = "causal_logits"


class _Modality(_Strict):
    method: str
    method_output_name: Any = None
    format: Literal["auto", "flat", "structured"] = "auto"


class _TextProcessing(_Strict):
    max_length: Size | None = None
    truncation: bool | Literal["longest_first"] = True
    padding: bool | Literal["longest"] = True  # padding is masked out, so we add none
    pad_to_multiple_of: Any = None


class _Processing(_Strict):
    text: _TextProcessing = field(default_factory=_TextProcessing)
    chat_template: dict[str, Any] = {}
    common: _Strict | None = None
    audio: Any = None
    image: Any = None
    video: Any = None


class _LoadingOptions(_Strict):
    trust_remote_code: Any = None  # sentence-transformers drops it too


class _Transformer(_Strict):
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, _Modality] | None = None
    module_output_name: str | None = None
    processing_kwargs: _Processing = field(default_factory=_Processing)
    max_seq_length: Size | None = None
    do_lower_case: bool = False
    unpad_inputs: Any = None
    model_args: _LoadingOptions | None = None
    model_kwargs: _LoadingOptions | None = None
    config_args: _LoadingOptions | None = None
    config_kwargs: _LoadingOptions | None = None
    tokenizer_args: _LoadingOptions | None = None
    processor_kwargs: _LoadingOptions | None = None


class SentenceSettings(_Strict):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Size | None = None
    similarity_fn_name: Literal["cosine", "dot", "euclidean", "manhattan"] = "cosine"
    activation_fn: str | None = None  # a cross-encoder's
    keep_in_fp32_modules: Any = None  # all that follows the pooling is in float32 here
    requirements: Any = None
    version: Any = field(default=None, name="__version__")


class TemplateSettings(NamedTuple):
    """How inputs go through the chat template."""

    is_required: bool = True  # otherwise it is used only if there is one that shows the inputs
    content_format: str = "auto"  # "flat": a string. "structured": a list of parts
    variables: dict[str, Any] | None = None
    keeps_ending: bool = True  # truncation keeps what the template writes after the text


class SentenceModules(NamedTuple):
    settings: SentenceSettings
    mode: str | None = None  # None without a Pooling module
    projections: tuple[ProjectionConfig, ...] = ()
    answer_tokens: tuple[int, ...] = ()
    normalizes: bool = False
    max_length: int | None = None
    lowercases: bool = False
    template: TemplateSettings | None = None


def has_modules(files: ModelFiles) -> bool:
    return bool(files.read_any_json("modules.json", "[]"))


def stated_type(files: ModelFiles) -> Any:
    """Returns the name of the class that saved the folder. Early versions don't record it."""
    return files.read_json(_SETTINGS_FILE).get("model_type") if has_modules(files) else None


def read_modules(files: ModelFiles, model_type: str) -> SentenceModules | None:
    """Reads the saved pipeline, or returns None if there is none of that type."""
    saved_type = stated_type(files) or "SentenceTransformer"
    check_value("model_type", saved_type, _PIPELINES)
    if not has_modules(files) or saved_type != model_type:
        return None
    modules = _convert("modules.json", files.read_any_json("modules.json", "[]"), list[_Module])
    first, *others = (each for each in modules if each.kind != "Dropout" or each is modules[0])
    if first.kind != "Transformer":
        raise Unsupported(f"its first module is {first.kind}. Use a model with a Transformer.")
    if first.path:
        raise Unsupported(f"its Transformer is in {first.path}. Move those files up a level.")
    transformer = _read_transformer(files)
    settings = _read(files, _SETTINGS_FILE, SentenceSettings)
    _check_pipeline(transformer, others, model_type)
    found = SentenceModules(
        settings,
        max_length=transformer.processing_kwargs.text.max_length or transformer.max_seq_length,
        lowercases=transformer.do_lower_case,
        template=_read_template_settings(transformer),
    )
    if not others:
        return found
    files.fetch([others[0].config_file])
    if others[0].kind == "LogitScore":
        score = _read(files, others[0].config_file, _LogitScore)
        tokens = score.true_token_id, score.false_token_id
        return found._replace(answer_tokens=tuple(each for each in tokens if each is not None))
    result = "scores" if model_type == "CrossEncoder" else "sentence_embedding"
    return found._replace(
        mode=_read_mode(files, others[0].config_file, found),
        projections=_read_projections(files, others[1:], result),
        normalizes=others[-1].kind == "Normalize",
    )


def asks_for_lower_case(files: ModelFiles) -> bool:
    """Checks whether the Transformer module lower-cases text before it is tokenized."""
    settings = files.read_json(_transformer_file(files)) if has_modules(files) else {}
    return bool(settings.get("do_lower_case"))


def torch_class(path: str) -> str:
    """Returns a torch class's bare name. Any other class keeps its path, so it matches none."""
    return path.rpartition(".")[2] if path.startswith("torch.") else path


def _transformer_file(files: ModelFiles) -> str:
    usual = "sentence_bert_config.json"
    return usual if files.read_json(usual) else next(filter(files.has, _TRANSFORMER_FILES), usual)


def _read_transformer(files: ModelFiles) -> _Transformer:
    transformer = _read(files, _transformer_file(files), _Transformer)
    task = transformer.transformer_task
    check_value("transformer_task", task, _OUTPUTS)
    if (modalities := transformer.modality_config) is not None:
        if not (used := modalities.get("message") or modalities.get("text")):
            raise Unsupported("its modality_config has no text. Use a model that reads text.")
        taken, given = _OUTPUTS[task]
        check_value("method", used.method, ("forward",))
        check_value("method_output_name", used.method_output_name, (taken,))
        check_value("module_output_name", transformer.module_output_name, (given,))
    return transformer


def _check_pipeline(transformer: _Transformer, others: list[_Module], model_type: str) -> None:
    task = transformer.transformer_task
    kinds = " ".join(module.kind for module in others)
    check_value("transformer_task", task, _PIPELINES[model_type])
    if not re.fullmatch(_PIPELINES[model_type][task], kinds):
        wanted = ", then ".join(re.findall(r"\w+", _PIPELINES[model_type][task])) or "none"
        raise Unsupported(
            f"the modules after its Transformer are {kinds!r}. Use a model with {wanted}."
        )


def _read_template_settings(transformer: _Transformer) -> TemplateSettings | None:
    if not (message := (transformer.modality_config or {}).get("message")):
        return None
    variables = dict(transformer.processing_kwargs.chat_template)
    refuse_unless(variables, **dict.fromkeys(_TEMPLATE_ARGUMENTS, ()))
    keeps_ending = bool(variables.pop("restore_suffix", True))
    return TemplateSettings(True, message.format, variables, keeps_ending)


def _read_mode(files: ModelFiles, name: str, found: SentenceModules) -> str:
    config = Fields(files.read_json(name))
    flagged = [mode for flag, mode in _MODE_OF_FLAG.items() if config.pop(flag, False)]
    pooling = _convert(name, config, _Pooling)
    modes = pooling.pooling_mode or flagged or "mean"
    mode = modes[0] if isinstance(modes, list) and len(modes) == 1 else modes
    check_value("pooling_mode", mode, _OUR_MODES)
    # sentence-transformers leaves out only a prompt that is put directly before the text.
    if any(found.settings.prompts.values()) and not found.template and mode != "lasttoken":
        refuse_unless(config, include_prompt=(True,))
    return _OUR_MODES[str(mode)]


def _read_projections(
    files: ModelFiles, modules: list[_Module], result: str
) -> tuple[ProjectionConfig, ...]:
    """Reads the Dense modules, and checks that each module takes its predecessor's output.

    Modules pass values by name, and the last must give `result`.
    """
    projections, value = [], "sentence_embedding"
    for module in modules:
        if module.kind == "Dense":
            files.fetch([module.config_file])
            dense = _read(files, module.config_file, _Dense)
            projections.append(_describe_dense(module.path, dense))
            names: _Normalize = dense
        elif module.path and files.has(module.config_file):  # early versions saved none
            names = _read(files, module.config_file, _Normalize)
        else:
            names = _Normalize()
        check_value("module_input_name", names.module_input_name, (value,))
        value = names.module_output_name or value
    check_value("module_output_name", value, (result,))
    return tuple(projections)


def _describe_dense(folder: str, dense: _Dense) -> ProjectionConfig:
    activation = torch_class(dense.activation_function)
    check_value("activation_function", activation, ("Tanh", "Identity"))
    check_value("use_residual", dense.use_residual, (False,))
    name = f"{folder}/linear"  # the slash tells `ModelFiles` that its tensors are in that folder
    return ProjectionConfig(
        name, dense.out_features, dense.bias, "tanh" if activation == "Tanh" else None
    )


def _read(files: ModelFiles, name: str, kind: type[Content]) -> Content:
    return _convert(name, Fields(files.read_json(name)), kind)


def _convert(name: str, content: Any, kind: type[Content]) -> Content:
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise Unsupported(f"its {name} has a setting that can't be applied: {error}") from None
