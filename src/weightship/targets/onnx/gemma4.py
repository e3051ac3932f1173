"""Completes onnxruntime-genai's builder for Gemma 4.

That builder takes every Gemma 4 to have experts, and reads the config as an older transformers gave
it. It also lacks two parts of the small models: the inputs for each layer, and the layers that
attend to an earlier layer's keys and values.

Only the builder's worker process imports this.
"""

from typing import Any

from weightship.targets.onnx.runtime import import_builder

_gemma = import_builder("builders.gemma")
_Gemma3: Any = _gemma.Gemma3Model
_Gemma4: Any = _gemma.Gemma4Model
_Gemma4WithExperts: Any = _gemma.Gemma4MoEModel


def builder_for(config: Any, *arguments: Any) -> Any:
    """Returns the builder for a Gemma 4, given the arguments of the builder's own classes."""
    has_experts = getattr(config.get_text_config(), "enable_moe_block", False)
    return (_WithExperts if has_experts else _Dense)(config, *arguments)


class _LayerInputs(_Gemma3):
    """Adds each layer's own input, between Gemma 3's layer and the scalar of Gemma 4's."""

    def make_embedding(self, embedding: Any) -> None:
        """Makes the tokens' embedding. The builder also calls this with the layers' own table."""
        if embedding is self.weights.get_input_embeddings().weight:
            super().make_embedding(embedding)
            self.embedded = self.layernorm_attrs["root_input"]

    def make_layer(self, layer_id: int, layer: Any) -> None:
        """Makes a layer, whose output the builder keeps as the two terms of a sum."""
        self.intermediate_size = layer.mlp.intermediate_size  # Later layers may be twice as wide.
        super().make_layer(layer_id, layer)
        if not getattr(layer, "hidden_size_per_layer_input", 0):
            return
        name, terms = f"/model/layers.{layer_id}/per_layer", self.layernorm_attrs
        hidden = self._node("Add", f"{name}/hidden", terms["root_input"], terms["skip_input"])
        gate = self._linear(f"{name}/gate", hidden, layer.per_layer_input_gate.weight)
        gate = self._node("Gelu", f"{name}/gate", gate, approximate="tanh")
        gated = self._node("Mul", f"{name}/gated", gate, self._layer_input(layer_id, name))
        update = self._linear(f"{name}/update", gated, layer.per_layer_projection.weight)
        update = self._norm(f"{name}/update", update, layer.post_per_layer_input_norm.weight)
        terms["skip_input"] = self._node("Add", f"{name}/output", terms["skip_input"], update)

    def _layer_input(self, layer_id: int, name: str) -> str:
        """Makes a layer's input, from its part of the token table and of the projection."""
        text = self.weights.get_decoder()
        width, table = text.hidden_size_per_layer_input, text.embed_tokens_per_layer
        own = slice(layer_id * width, (layer_id + 1) * width)
        rows = self._weight(f"{name}/token", table.weight[:, own])
        token = self._node("Gather", f"{name}/token", rows, self.input_names["input_ids"])
        token = self._scaled(f"{name}/token", token, width**0.5)
        place, projection = f"{name}/context", text.per_layer_model_projection.weight[own]
        context = self._linear(place, self.embedded, projection)
        context = self._scaled(place, context, text.per_layer_model_projection_scale)
        context = self._norm(place, context, text.per_layer_projection_norm.weight)
        both = self._node("Add", f"{name}/input", token, context)
        return self._scaled(f"{name}/input", both, text.per_layer_input_scale)

    def _node(self, operator: str, name: str, *inputs: str, **attributes: Any) -> str:
        """Adds a node with one float output, and returns that output's name."""
        output = f"{name}/{operator}/output_0"
        self.make_node(operator, inputs, [output], name=f"{name}/{operator}", **attributes)
        self.make_value(output, self.io_dtype)
        return output

    def _weight(self, name: str, tensor: Any) -> str:
        """Adds a weight to the graph, and returns its name."""
        self.make_initializer(tensor, f"{name}/weight", to=self.io_dtype)
        return f"{name}/weight"

    def _linear(self, name: str, values: str, weight: Any) -> str:
        """Adds a linear layer with no bias."""
        return self._node("MatMul", name, values, self._weight(f"{name}/linear", weight.T))

    def _norm(self, name: str, values: str, weight: Any) -> str:
        """Adds an RMS norm over the last axis."""
        scale, epsilon = self._weight(f"{name}/norm", weight), self.layernorm_attrs["epsilon"]
        return self._node("SimplifiedLayerNormalization", name, values, scale, epsilon=epsilon)

    def _scaled(self, name: str, values: str, factor: float) -> str:
        """Adds a product with a constant."""
        return self._node("Mul", name, values, f"/model/constants/FLOAT/{factor}")


class _Dense(_Gemma4, _LayerInputs):
    """Builds a Gemma 4 with no experts.

    A layer that shares keys and values still caches its own copy, as the runtime expects of each.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.keys_and_values: dict[str, dict[str, str]] = {}  # The latest of each kind of layer.

    def make_config_init(self, config: Any) -> None:
        """Lifts the text model's settings to the top, with one size for each kind of layer."""
        text = config.get_text_config()
        text.allow_global_per_layer_attribute_access = True
        full = text.per_layer_config[text.layer_types.index("full_attention")]
        settings = text.to_dict() | {
            "global_head_dim": full.head_dim,
            "num_global_key_value_heads": full.num_key_value_heads,
        }
        for key, value in settings.items():
            if key != "per_layer_config" and not hasattr(config, key):
                setattr(config, key, value)

    def make_attention_input_proj(
        self, layer_id: int, attention: Any, root_input: str, **options: Any
    ) -> None:
        """Projects to queries, and to keys and values unless the layer shares an earlier one's."""
        if not attention.is_kv_shared_layer:
            return super().make_attention_input_proj(layer_id, attention, root_input, **options)
        name = f"/model/layers.{layer_id}/attn/q_proj"
        self.attention_attrs["q_path"] = self._linear(name, root_input, attention.q_proj.weight)
        return None

    def make_attention_qk_rope_and_norm(
        self, layer_id: int, attention: Any, **options: Any
    ) -> tuple[str, str]:
        """Norms and rotates the queries and the layer's own keys, or else takes the shared ones.

        Returns two empty names, since the attention operator is given no cosines and sines.
        """
        paths, kind = self.attention_attrs, self.layer_types[layer_id]
        if not attention.is_kv_shared_layer:
            super().make_attention_qk_rope_and_norm(layer_id, attention, **options)
            self.keys_and_values[kind] = {key: paths[key] for key in ("k_path", "v_path")}
            return "", ""
        name, shape = f"/model/layers.{layer_id}/attn", "/model/constants/INT64/[0, -1, {}]".format
        heads = self._node("Reshape", f"{name}/q_heads", paths["q_path"], shape(self.head_size))
        heads = self._norm(f"{name}/q_heads", heads, attention.q_norm.weight)
        queries = self._node("Reshape", f"{name}/q_norm", heads, shape(self.q_size))
        self.make_rotary_embedding_op(f"{name}/q_rotary", queries, **options)
        paths.update(self.keys_and_values[kind], q_path=f"{name}/q_rotary/output_0")
        return "", ""


class _WithExperts(_Dense, _Gemma4WithExperts):
    """Builds a Gemma 4 that has experts beside each layer's dense MLP."""
