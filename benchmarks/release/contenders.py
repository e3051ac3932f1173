"""The rows of the table: weightship's releases, and the unchecked routes that they stand beside."""

from dataclasses import dataclass, field
from typing import Literal

TOKENS = tuple(f"<sound_{index}>" for index in range(21))
UNCHECKED = {"verify": {"behaviour": False}}

Model = Literal["single", "sharded", "trainer", "witnessed"]


@dataclass(frozen=True)
class Stage:
    """One command of an unchecked route: a function of peers.py, in a process of its own.

    Attributes:
        options: Its arguments after the folders.
        source: The stage whose output it reads. Without, it reads the base and the adapter.
        environment: The virtual environment that has its library. By default it is ours.
    """

    function: str
    options: tuple[str, ...] = ()
    source: "Stage | None" = None
    environment: str | None = None
    model: Model = "single"

    @property
    def name(self) -> str:
        """The stage's name in the results, such as "llama_quantize Q8_0"."""
        return " ".join([self.function, *self.options[:1]])

    @property
    def chain(self) -> tuple["Stage", ...]:
        """The stages that lead to this one, in order, and then itself."""
        return (*(self.source.chain if self.source else ()), self)


@dataclass(frozen=True)
class Route:
    """A row that checks nothing. `outputs` are the stages whose files its user wants."""

    label: str
    outputs: tuple[Stage, ...]

    @property
    def stages(self) -> tuple[Stage, ...]:
        """Every stage that the route runs, each once and after its source."""
        return tuple(dict.fromkeys(stage for output in self.outputs for stage in output.chain))

    @property
    def model(self) -> Model:
        """The kind of inputs that the route starts from."""
        return self.stages[0].model


@dataclass(frozen=True)
class Release:
    """A row of weightship's.

    Attributes:
        recipe: Its recipe, less the paths.
        beside: The name of the unchecked route that gives the same files.
    """

    label: str
    recipe: dict = field(default_factory=dict)
    beside: str | None = "peft"
    model: Model = "single"
    mode: Literal["direct", "server", "rerun", "start-up"] = "direct"


FLOOR = Stage("floor")
MERGE = Stage("load_merge_save", environment="peers")
FP8 = Stage("llm_compressor", ("FP8_DYNAMIC",), MERGE, "llm-compressor")
INT8 = Stage("llm_compressor", ("W8A8",), MERGE, "llm-compressor")
MLX = Stage("mlx_convert", source=MERGE)
F16 = Stage("gguf_convert", ("f16",), MERGE)
# The converter writes Q8_0 itself, which takes less processor time and disk than going by F16.
Q8 = Stage("gguf_convert", ("q8_0",), MERGE)
Q8_BY_F16 = Stage("llama_quantize", ("Q8_0",), F16)
Q4 = Stage("llama_quantize", ("Q4_K_M",), F16)

TOGETHER = {"gguf": {"types": ["Q8_0"]}, "compressed": True, "mlx": True, "latest": "live"}
ADDED_TOKENS = {"vocab": {"add_tokens": TOKENS, "pad_to_multiple": 64}}

HEADLINE: dict[str, Release | Route] = {
    "floor": Route("Copy, hash and sync", (FLOOR,)),
    "plain": Release("weightship, plain"),
    "peft": Route("PEFT: load, merge, save", (MERGE,)),
    "fp8": Release("weightship, FP8", {"compressed": {"schemes": ["fp8"]}}, "peft-fp8"),
    "peft-fp8": Route("PEFT, llm-compressor to FP8", (FP8,)),
    "int8": Release("weightship, int8", {"compressed": {"schemes": ["int8"]}}, "peft-int8"),
    "peft-int8": Route("PEFT, llm-compressor to int8", (INT8,)),
    "q8": Release("weightship, GGUF Q8_0", {"gguf": {"types": ["Q8_0"]}}, "peft-q8"),
    "peft-q8": Route("PEFT, converter to Q8_0", (Q8,)),
    "q4": Release("weightship, GGUF Q4_K_M", {"gguf": {"types": ["Q4_K_M"]}}, "peft-q4"),
    "peft-q4": Route("PEFT, converter, llama-quantize to Q4_K_M", (Q4,)),
    "mlx": Release("weightship, MLX", {"mlx": True}, "peft-mlx"),
    "peft-mlx": Route("PEFT, mlx_lm.convert", (MLX,)),
    "together": Release("weightship, Q8_0, FP8 and MLX, live", TOGETHER, "peft-together"),
    "peft-together": Route("PEFT, then the tools for all three", (FP8, Q8, MLX)),
}
CONTENDERS = HEADLINE | {
    "peft-q8-by-f16": Route("PEFT, converter, llama-quantize to Q8_0", (Q8_BY_F16,)),
    "witnessed": Release("weightship, with a witness", model="witnessed"),
    "hashes": Release("weightship, behaviour check off", UNCHECKED),
    "unsloth": Route("unsloth-zoo", (Stage("unsloth", environment="peers"),)),
    "axolotl": Route("axolotl", (Stage("axolotl", environment="peers"),)),
    "tokens": Release(
        "weightship, behaviour check off, added tokens", UNCHECKED | ADDED_TOKENS, "resize"
    ),
    "resize": Route("PEFT, added tokens", (Stage("load_merge_save", TOKENS, environment="peers"),)),
    "sharded": Release(
        "weightship, behaviour check off, 5 shards", UNCHECKED, "axolotl-sharded", "sharded"
    ),
    "axolotl-sharded": Route(
        "axolotl, 5 shards", (Stage("axolotl", environment="peers", model="sharded"),)
    ),
    "pt": Release("weightship, behaviour check off, trainer .pt", UNCHECKED, None, "trainer"),
    "pt-checked": Release("weightship, trainer .pt", beside=None, model="trainer"),
    "server": Release("weightship, behaviour check off, Prefect server", UNCHECKED, mode="server"),
    "server-checked": Release("weightship, Prefect server", mode="server"),
    "rerun": Release("weightship, up to date", UNCHECKED, None, mode="rerun"),
    "start-up": Release("weightship, start-up alone", beside=None, mode="start-up"),
}
# PEFT needs the whole model in memory, and GGUF's files together outgrow most scratch disks.
LARGER_THAN_MEMORY = ("floor", "plain", "fp8")
