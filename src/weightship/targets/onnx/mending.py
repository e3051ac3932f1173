"""Mends onnxruntime-genai's builder where it fails on a family, or builds another model.

Only the builder's worker process imports this. The graphs use onnxruntime's own operators alone.
"""

from types import SimpleNamespace
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from weightship.targets.onnx import gemma4
from weightship.targets.onnx.runtime import import_builder

_L2_EPSILON = 1e-6  # transformers' Qwen3.5 has it in its code, and not in its config.


def mend_builder() -> None:
    """Patches the builder's classes, for the rest of this process."""
    _mend_scaled_rope()
    _mend_gemma_3()
    _mend_ministral_3()
    _mend_olmo()
    _mend_smollm_3()
    _mend_qwen_3_5()
    script = import_builder("builder")
    script.Gemma4Model = script.Gemma4MoEModel = gemma4.builder_for


def _mend_scaled_rope() -> None:
    """Makes the builder take a scaled RoPE's frequencies from transformers.

    Its own YaRN does not round the ends of its ramp, and its Llama ignores all scaling but one.
    """
    base = import_builder("builders.base").Model
    make_own = base.make_rotary_embedding_caches_from_scratch

    def make_caches(self: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the cosines and the sines of every position."""
        if not hasattr(self, "weights"):  # A family with two RoPEs makes them before it loads any.
            return make_own(self)
        config = self.weights.config.get_text_config()
        kind = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
        if kind not in ("linear", "yarn", "llama3"):
            return make_own(self)
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
        angles = torch.outer(torch.arange(self.context_length).float(), frequencies).repeat(1, 2)
        return angles.cos() * scale, angles.sin() * scale

    base.make_rotary_embedding_caches_from_scratch = make_caches


def _mend_gemma_3() -> None:
    """Makes the builder read Gemma 3's RoPE, which transformers 5 states for each kind of layer.

    Only the layers of full attention are scaled, and the builder would scale the others too.
    """
    gemma = import_builder("builders.gemma").Gemma3Model
    init_rope, make_caches = gemma.make_rope_init, gemma.__base__.make_rotary_embedding_caches

    def make_rope_init(self: Any, config: Any) -> None:
        """Notes both bases, and has the builder read the rest from the layers of full attention."""
        full, sliding = (config.rope_parameters[f"{k}_attention"] for k in ("full", "sliding"))
        self.rope_attrs["theta"] = full["rope_theta"]
        config.rope_local_base_freq = sliding["rope_theta"]
        init_rope(self, SimpleNamespace(rope_parameters=full))

    def make_both_caches(self: Any) -> None:
        """Makes the cosines and sines of full attention, and then the unscaled ones of windows."""
        self.cos_cache_global_name, self.sin_cache_global_name = "cos_global", "sin_global"
        self.cos_cache_local_name, self.sin_cache_local_name = "cos_local", "sin_local"
        make_caches(self, cos_cache_name="cos_global", sin_cache_name="sin_global")
        self.rope_attrs.update(create_caches=True, theta=self.rope_local_theta, rescale_factors=1)
        make_caches(self, cos_cache_name="cos_local", sin_cache_name="sin_local")

    gemma.make_rope_init = make_rope_init
    gemma.make_rotary_embedding_multi_cache = make_both_caches


def _mend_ministral_3() -> None:
    """Makes queries grow with their position, as Ministral 3's do beyond its original length."""
    mistral = import_builder("builders.mistral").Mistral3TextModel
    rotate, table = mistral.make_attention_qk_rope, "/model/query_scales"

    def make_attention_qk_rope(self: Any, layer_id: int, **options: Any) -> tuple[str, str]:
        """Rotates one layer's queries and keys, and scales the queries."""
        caches = rotate(self, layer_id, **options)
        rope = self.weights.config.get_text_config().rope_parameters
        if not (beta := rope.get("llama_4_scaling_beta")):
            return caches
        if table not in self.values:
            laps = torch.arange(self.context_length) // rope["original_max_position_embeddings"]
            self.make_initializer(1 + beta * laps.log1p()[:, None], table)
            places = [table, self.input_names["position_ids"]]
            self.make_gather(f"{table}/Gather", places, self.io_dtype, None, axis=0)
        name, paths = f"/model/layers.{layer_id}/attn/q_scale/Mul", self.attention_attrs
        self.make_mul(name, [paths["q_path"], f"{table}/Gather/output_0"], self.io_dtype, None)
        paths["q_path"] = f"{name}/output_0"
        return caches

    mistral.make_attention_qk_rope = make_attention_qk_rope
    # The queries must be a value of their own, and the positions an input.
    mistral.is_packed_matmul_supported = mistral.is_fused_rope_supported = lambda self: False


def _mend_olmo() -> None:
    """Gives the first OLMo its layer norms, which the builder takes for RMS norms."""
    olmo = import_builder("builders.olmo").OLMoModel
    set_up = olmo.__init__

    def init(self: Any, *arguments: Any) -> None:
        """Sets the builder up, with the epsilon that transformers has in its code."""
        set_up(self, *arguments)
        self.layernorm_attrs.update(simple=False, epsilon=1e-5)

    olmo.__init__ = init


def _mend_smollm_3() -> None:
    """Makes the builder leave RoPE out of the layers that have none, in which it would fail."""
    smollm = import_builder("builders.smollm").SmolLM3Model
    attend = smollm.make_attention

    def make_attention(self: Any, layer_id: int, *arguments: Any, **options: Any) -> None:
        """Makes one layer's attention. Despite its name, `no_rope_layers` has 1 for RoPE."""
        self.attention_attrs["rope"] = bool(self.no_rope_layers[layer_id])
        attend(self, layer_id, *arguments, **options)

    smollm.make_attention = make_attention


def _mend_qwen_3_5() -> None:
    """Gives the L2 norm of linear attention its epsilon, which ONNX's LpNormalization lacks."""

    def make_lp_normalization(
        self: Any, name: str, vectors: str, dtype: Any, shape: list[Any], **_: int
    ) -> None:
        """Makes the L2 norm over the last axis, as an RMS norm that is scaled by its width."""
        width, scale, output = shape[-1], f"{name}/scale", f"{name}/output_0"
        self.make_initializer(torch.full((width,), width**-0.5), scale, to=dtype)
        settings = {"name": name, "axis": -1, "epsilon": _L2_EPSILON / width}
        self.make_node("SimplifiedLayerNormalization", [vectors, scale], [output], **settings)
        self.make_value(output, dtype, shape)

    import_builder("builders.qwen").Qwen35TextModel.make_lp_normalization = make_lp_normalization
