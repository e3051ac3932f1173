"""Defines `Recipe`, the validated recipe, and its sections for loading, editing and checking.

The sections come first and `Recipe` last. Its other keys are in `publishing` and `targets`.
Attribute docstrings become the help text of the JSON Schema.
"""

import datetime
import re
import zoneinfo
from typing import Annotated, Any, Literal, Self

from cronsim import CronSim, CronSimError
from pydantic import (
    BeforeValidator,
    ByteSize,
    Discriminator,
    Field,
    Tag,
    field_validator,
    model_validator,
)

from weightship.recipe.fields import (
    JsonSettings,
    ModelText,
    OneOrMany,
    PathText,
    PatternText,
    Settings,
    TopLevel,
)
from weightship.recipe.publishing import Publishing
from weightship.recipe.targets import CompressedSection, CoreML, GgufSection, MlxSection
from weightship.storage.text import digest_of

DTYPE_SPELLINGS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}

_CRON_NICKNAMES = ("@hourly", "@daily", "@weekly", "@monthly", "@yearly")

Token = Annotated[str, Field(min_length=1)]
Tokens = Annotated[tuple[Token, ...], OneOrMany]
Number = Annotated[float, Field(allow_inf_nan=False)]
ServingDType = Annotated[
    Literal["keep", "bfloat16", "float16", "float32"],
    BeforeValidator(lambda value: DTYPE_SPELLINGS.get(str(value), value)),
]


def _accept_quantized(value: object) -> object:
    """Accepts "quantized" as another spelling of "quantised"."""
    return "quantised" if value == "quantized" else value


def _witness_mode(value: object) -> object:
    """Normalises `verify.witness` to auto, required or off, and passes a path through.

    `false` and `no` mean off, because most YAML readers turn `off` into false. `true` and `yes`
    mean required. Any other word with no slash or dot raises ValueError, as a misspelt mode.
    """
    word = str(value).lower()
    word = {"false": "off", "no": "off", "true": "required", "yes": "required"}.get(word, word)
    if word in ("auto", "required", "off"):
        return word
    if "/" not in word and "." not in word:
        raise ValueError("should be auto, required, off, or the path of a witness")
    return value


# The `files` section: exceptions to the rules on which files of an input are carried or refused.
class Files(Settings):
    include: Tokens = ()
    """Files to carry although no loader reads them: paths or patterns within an input's folder."""
    ignore: Tokens = ()
    """Files or folders, weights above all, that are knowingly left behind."""
    known_whole: Tokens = ()
    """Weight files or checkpoint folders that only look half-written."""


# The mapping form of `pick`: a metric in the trainer's log by which checkpoints are ranked.
class Metric(Settings):
    metric: Token
    """As the trainer logs it, such as eval_accuracy."""
    direction: Literal["min", "max"] | None = None
    """Which end is best. Default for a name that ends in `loss`: min."""

    @property
    def best_is(self) -> str:
        """Which end of the metric is best, "min" or "max": `direction`, or by default "min"."""
        return self.direction or "min"

    @model_validator(mode="after")
    def _require_direction(self) -> Self:
        """Requires `direction` (min or max) in `pick`, unless the metric's name ends in `loss`."""
        if self.direction is None and not self.metric.endswith("loss"):
            raise ValueError(f"say whether {self.metric} is best at direction: min, or max")
        return self


def _pick_form(value: object) -> str | None:
    """Tells pydantic how the recipe's `pick` is written, as a "word" or as a "mapping".

    The words are `newest` and `best`, and the mapping names a metric. Anything else gives None,
    which pydantic reports as an error.
    """
    if isinstance(value, dict | Metric):
        return "mapping"
    return "word" if value in ("newest", "best") else None


PickRule = Annotated[
    Annotated[Literal["newest", "best"], Tag("word")] | Annotated[Metric, Tag("mapping")],
    Discriminator(
        _pick_form,
        custom_error_type="pick",
        custom_error_message="should be newest, best, or hold a metric and its direction",
    ),
]


# An entry of `lora.adapters`: an adapter to merge besides the checkpoint's own.
class FurtherAdapter(Settings):
    path: ModelText
    """A PEFT adapter folder or Hub id."""
    weight: Number = 1.0
    """Multiplies the adapter's scale."""


# The `lora.combine` section: how several adapters' updates are pruned and added.
class Combine(Settings):
    method: Literal["ties", "dare_linear", "dare_ties"]
    """As in PEFT's merge_utils, on each layer's full updates."""
    density: Number = Field(gt=0, le=1)
    """The share of each update's entries that is kept."""
    majority_sign_method: Literal["total", "frequency"] = "total"
    """Whether an entry's sign is that of the updates' sum, or the one that most of them have."""
    seed: int = 0
    """Decides which entries DARE drops."""

    @property
    def drops_at_random(self) -> bool:
        """Whether the adapters' updates are pruned at random, as in DARE, not by magnitude."""
        return self.method.startswith("dare")

    @property
    def elects_signs(self) -> bool:
        """Whether only the adapters' entries with the majority's sign are merged, as in TIES."""
        return self.method.endswith("ties")


# The `lora` section: whether and how adapters are merged.
class Lora(Settings):
    merge: Literal["auto"] | bool = "auto"
    """true: fail if there is no adapter. false: release the adapter itself."""
    adapters: tuple[FurtherAdapter, ...] = ()
    """Further adapters, applied in order after the checkpoint's own."""
    combine: Combine | None = None
    """Combines the adapters by TIES or DARE. Default: their updates are added up."""
    alpha: Number | None = Field(default=None, gt=0)
    """lora_alpha, for LoRA tensors that come with no adapter config, or with one that says 0."""
    alpha_pattern: dict[str, Number] = Field(default_factory=dict)
    """PEFT's alpha_pattern in the order of training, where no adapter config keeps that order."""
    rank_pattern: dict[str, Annotated[int, Field(ge=1)]] = Field(default_factory=dict)
    """PEFT's rank_pattern in the order of training, where the adapter config has it sorted."""
    use_rslora: bool = False
    """PEFT's use_rslora, for LoRA tensors that come with no adapter config."""
    merge_into: Annotated[
        Literal["auto", "stored", "quantised"], BeforeValidator(_accept_quantized)
    ] = "auto"
    """Which base a QLoRA is merged into. auto: as its witness saw it, unless `base` is set."""
    base_is_residual: bool = False
    """Declares the base to be the residual that PiSSA, OLoRA, LoftQ or their kin left."""
    allow_erased_update: bool = False
    """Release even if the update is zero, or rounding erases most of it."""


# The `vocab` section: edits to the tokenizer, and with it to the embedding.
class Vocab(Settings):
    add_tokens: Tokens = ()
    """Tokens to add, in order. Those that exist are left alone."""
    add_special_tokens: Tokens = ()
    """Tokens to add after those, marked as special."""
    describe: dict[Token, Token] = Field(default_factory=dict)
    """New token to a text. Its rows start as the mean of that text's tokens."""
    pad_to_multiple: int | None = Field(default=None, ge=1, le=65536)
    """Pads the tokenizer, and with it the embedding, to a multiple of this."""
    eos_token: Token | None = None
    """Replaces the end-of-sequence token."""
    extra_stop_tokens: Tokens = ()
    """Further tokens that end generation."""
    pad_token: Token | None = None
    """Replaces the padding token."""
    chat_template: PathText | None = None
    """A Jinja file that replaces the chat template."""


# The `serving` section: how the released weights are stored.
class Serving(Settings):
    dtype: ServingDType = "keep"
    """The dtype of the released weights."""
    max_shard_size: Annotated[ByteSize, Field(gt=0)] = ByteSize(5 * 10**9)
    """Such as 5GB or 500MiB. A larger tensor gets a shard of its own."""


# The `verify` section: what the behaviour check compares the release on.
class Verify(Settings):
    behaviour: bool = True
    """Compare the release with the source under PEFT, unmerged."""
    prompts: Tokens = ()
    """Short texts to compare on, in place of the built-in ones."""
    witness: Annotated[
        Literal["auto", "required", "off"] | PathText,
        BeforeValidator(_witness_mode, json_schema_input_type=str | bool),
    ] = "auto"
    """auto: prove the release against a witness if there is one. Or required, off, or its path."""

    @model_validator(mode="after")
    def _check_witness(self) -> Self:
        """Refuses a recipe that demands a witness but turns the behaviour check off."""
        if self.needs_witness and not self.behaviour:
            raise ValueError("a witness is part of the behaviour check; remove behaviour: false")
        return self

    @property
    def needs_witness(self) -> bool:
        """Whether a missing witness is an error: `witness` is "required" or a path."""
        return self.witness not in ("auto", "off")

    def required_checks(self) -> tuple[str, ...]:
        """Names the checks that a release must have passed to satisfy this `verify` section.

        They are "behaviour", and "prompt DIGEST" with a short hash of each of `prompts`. With the
        behaviour check off, there are none. The witness is not included.
        """
        prompts = (f"prompt {digest_of(prompt)[:12]}" for prompt in self.prompts)
        return ("behaviour", *prompts) if self.behaviour else ()


# The `cluster` section: the Dask cluster that writes and reads back the shards.
class Cluster(Settings):
    address: str
    """A Dask scheduler, such as tcp://scheduler:8786."""

    @field_validator("address")
    @classmethod
    def _check_address(cls, address: str) -> str:
        """Requires the Dask scheduler's address to be HOST:PORT, perhaps after tcp:// or tls://."""
        if not re.fullmatch(r"((tcp|tls)://)?([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", address):
            raise ValueError("should be tcp://HOST:PORT or tls://HOST:PORT")
        return address


# The `schedule` section: when a served or deployed recipe runs.
class Schedule(Settings):
    bare_key = "cron"

    cron: str
    """Minute, hour, day, month and weekday, as in "0 3 * * *"; or a name such as @daily."""
    timezone: str | None = None
    """Such as Europe/Berlin. Default: UTC."""

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> dict[str, Any]:
        """Returns the JSON Schema of `schedule`, widened to accept a bare cron string too."""
        schema = handler.resolve_ref_schema(handler(core_schema))
        schema["type"] = ["string", "object"]
        return schema

    @field_validator("cron")
    @classmethod
    def _check_cron(cls, cron: str) -> str:
        """Requires a name such as @daily, or five valid cron fields, returned single-spaced."""
        fields = cron.split()
        if cron in _CRON_NICKNAMES:
            return cron
        # Libraries disagree on where a sixth field, for seconds, stands.
        if len(fields) != 5:
            raise ValueError('should have five fields (minute hour day month weekday): "0 3 * * *"')
        try:
            CronSim(cron, datetime.datetime.now(datetime.UTC))
        except CronSimError as error:
            raise ValueError(f"{cron!r} is not a cron expression: {str(error).lower()}") from None
        return " ".join(fields)

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, timezone: str | None) -> str | None:
        """Requires a name from the IANA time zone database, if a zone is given."""
        if timezone is not None and timezone not in zoneinfo.available_timezones():
            raise ValueError(f"{timezone!r} is not a time zone such as UTC or Europe/Berlin")
        return timezone


class Loading(TopLevel):
    """The keys that say which model was trained."""

    checkpoint: Annotated[tuple[PatternText, ...], OneOrMany] = ()
    """A file, folder, Hub id or URL; or patterns, meaning the newest match."""
    pick: PickRule | None = None
    """newest (the default); best, as the trainer recorded it; or {metric, direction}."""
    average: int = Field(default=1, ge=1)
    """Releases the mean of this many checkpoints: the newest, or the best."""
    state_key: str | None = None
    """Which set of weights to take, where one file holds several."""
    base: ModelText | None = None
    """The base model. Default: the one that the checkpoint names."""
    allow_other_base: bool = False
    """Merge into a base that is known to differ from the one trained on."""
    fill_missing_from_base: bool = False
    """Take the tensors that the checkpoint lacks from the base."""
    value_head: Literal["reward", "critic"] | None = None
    """What the checkpoint's value head is, where no training log says."""
    task: Token | None = None
    """What the model is for, by the Hub's name, such as text-ranking. Default: recognised."""
    trust_remote_code: bool = False
    """Let the model folder's own Python code run."""
    files: Files = Files()
    config: JsonSettings = Field(default_factory=dict)
    """Keys of config.json that training set and the checkpoint does not record."""
    generation: JsonSettings = Field(default_factory=dict)
    """Keys of generation_config.json, such as temperature or language."""
    lora: Lora = Lora()

    @model_validator(mode="after")
    def _check_lora_keys(self) -> Self:
        """Refuses LoRA settings that contradict each other.

        `lora.combine` needs `lora.adapters`. `lora.merge: false` rules out `lora.adapters`, an
        `average` above 1, `lora.merge_into: quantised` and `config`.
        """
        if self.lora.merge is False and self.lora.adapters:
            raise ValueError("lora.adapters can only be merged; remove lora.merge: false")
        if self.lora.combine and not self.lora.adapters:
            raise ValueError("lora.combine is for several adapters; list them under lora.adapters")
        if self.lora.merge is False and self.average > 1:
            raise ValueError("average is taken over merged weights; remove lora.merge: false")
        if self.lora.merge is False and self.lora.merge_into == "quantised":
            raise ValueError("lora.merge_into needs a merge; remove lora.merge: false")
        if self.lora.merge is False and self.config:
            raise ValueError(
                "an adapter has no config.json to hold config; remove lora.merge: false"
            )
        return self


class Recipe(Publishing, Loading):
    """What to release, and how."""

    vocab: Vocab = Vocab()
    serving: Serving = Serving()
    coreml: CoreML | None = None
    gguf: GgufSection = None
    """GGUF files for llama.cpp, and a Modelfile for Ollama."""
    compressed: CompressedSection = None
    """FP8 and int8 folders, for vLLM, SGLang and transformers."""
    mlx: MlxSection = None
    """A folder for mlx-lm."""
    onnx: bool = False
    """A graph for onnxruntime, or for onnxruntime-genai if the model is a decoder."""
    verify: Verify = Verify()
    dataset: PathText | None = None
    """A dataset whose token statistics go into the report."""
    cluster: Cluster | None = None
    """Spreads the writing and reading back of shards over a cluster that shares the disks."""
    schedule: Schedule | None = None
    """When `weightship serve` and `weightship deploy` run it."""

    @model_validator(mode="after")
    def _require_input(self) -> Self:
        """Requires the recipe to have `checkpoint` or `coreml.source`.

        It also refuses `coreml.convert` together with `lora.merge: false`.
        """
        if not self.checkpoint and not (self.coreml and self.coreml.source):
            raise ValueError("checkpoint is required, unless coreml.source is given")
        if self.lora.merge is False and self.coreml and self.coreml.convert:
            raise ValueError("coreml.convert needs a merged model; remove lora.merge: false")
        return self
