"""Which models can keep packed documents apart in one pass. All others run on each document in turn."""

from typing import Any

import torch
from torch import Tensor, nn

from eaves.transformers._documents import Packing
from eaves.transformers._layers import linear
from eaves.transformers._models import is_chosen

_ONE_PASS = """
afmoe albert apertus apertus1p5_text arcee aria_text axk1 bailing_hybrid beam bert bert-generation bitnet
clip_text_model codegen cohere cohere2 cohere2_moe cosmos3_edge_text ctrl cwm dbrx deepseek_v2 deepseek_v3
diffllama distilbert dots1 electra embedding_gemma2_text emu3_text_model ergo ernie ernie4_5 ernie4_5_moe esmc
eurobert exaone4 exaone_moe falcon flava_text_model flex_olmo flint gemma gemma2 gemma3_text gemma3n_text
gemma4_text gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite glm4v_moe_text glm4v_text glm_image_text
glm_ocr_text gpt2 gpt_bigcode gpt_neox gpt_neox_japanese gpt_oss gptj granite granite_docling_text granite_swa
granitemoe granitemoe_swa granitemoeshared gte helium hrm_text hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl_text
hy_v3 hyperclovax imagegpt jais2 jetmoe jina_embeddings_v3 kimi_linear kolibri1 laguna lara_mini llama
llama4_text longcat_flash megatron-bert mellum mimo_v2_flash minicpm3 minicpm5_moe minimax_m2 ministral
ministral3 mistral mistral4 mixtral mllama_text_model modernbert modernbert-decoder molmo2_text molmo3_text
muse_glimmer_text muse_spark_text nanochat nemotron neomme nomic_bert olmo olmo2 olmo3 olmo_hybrid olmoe
openai_privacy_filter paddleocr_vl_text persimmon phi phi3 phimoe qwen2 qwen2_5_omni_text qwen2_5_vl_text
qwen2_moe qwen2_vl_text qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_omni_moe_text
qwen3_vl_moe_text qwen3_vl_text rembert roc_bert roformer seed_oss smollm3 solar_open splinter stablelm
starcoder2 step3p5 tipsv2_text_model ultrabert vaultgemma xglm youtu
"""
_OWN_POSITIONS = """
biogpt camembert data2vec-text opt roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl xmod
"""
ONE_PASS = frozenset(_ONE_PASS.split())
"""Families that mix tokens only under their masks, or in linear layers that eaves serves.

Nothing in a model tells that, so `tools/test-packing` checks each, and names those that could be added.
"""
OWN_POSITIONS = frozenset(_OWN_POSITIONS.split())
"""More of them, whose positions are not the tokens' indices by default. These need `position_ids`."""

_KNOWN = ("torch", "transformers", "peft", "accelerate", "bitsandbytes", "torchao")
_MIXERS = (nn.modules.conv._ConvNd, nn.RNNBase)


def has_convolution(model: nn.Module) -> bool:
    """Whether a model mixes tokens in a way that no mask reaches, as nearly all recurrent ones do."""
    return any(isinstance(module, _MIXERS) for module in model.modules())


def obstacle(model: Any, arguments: dict[str, Any], packing: Packing) -> str | None:
    """Why one pass cannot keep this model's documents apart, whatever their positions."""
    if not is_chosen(model.config):
        return f'{type(model).__name__} does not run on "eaves"'
    served: tuple[str, ...] = ()
    for name, module in model.named_modules():
        if name.startswith(served):
            continue
        why = None
        if not packing.traced and linear.is_linear(module):
            why, served = linear.obstacle_to_packing(module, arguments, packing), (*served, f"{name}.")
        elif isinstance(module, _MIXERS):
            why = "mixes tokens outside attention"
        elif _is_foreign(type(module)):
            why = "is not transformers' own, and may mix tokens"
        if why:
            return f"{name or 'the model'} ({type(module).__name__}) {why}"
    family = model.config.model_type
    if family not in ONE_PASS and family not in OWN_POSITIONS:
        return f"the layers of {type(model).__name__} are not known to mix tokens only under their masks"
    if family in OWN_POSITIONS and not packing.has_positions:
        return f"{type(model).__name__} counts its positions in its own way, and got no position_ids"
    for name in ("encoder_hidden_states", "cross_attention_states"):
        if arguments.get(name) is not None:
            return f"{type(model).__name__} also attends to `{name}`"
    return None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_foreign(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in _KNOWN and not issubclass(kind, (nn.Linear, nn.Embedding))


def limits(config: Any, positions: Tensor, packing: Packing) -> list[tuple[Tensor, str]]:
    """Conditions of one pass, each with its reason: a long row changes some models' arithmetic."""
    found = []
    if getattr(config, "attn_temperature_tuning", False):
        found.append((packing.indices().max() + 1 < config.floor_scale, "its attention scales with the row"))
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in [ropes] if "rope_type" in ropes else [x for x in ropes.values() if isinstance(x, dict)]:
        kind = rope.get("rope_type", "default")
        if kind == "longrope" or "dynamic" in kind:
            limit = rope.get("original_max_position_embeddings") if kind == "longrope" else None
            limit = limit or config.max_position_embeddings
            found.append((positions.max() < limit, f"its {kind} rope follows the longest document"))
    return found
