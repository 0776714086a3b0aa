"""Tiny random transformers models, in pairs that differ only in their attention."""

import copy

import pytest
import torch
import transformers
from packaging.version import Version

import eaves.transformers
from eaves.transformers import _versions

VOCABULARY = 99
# From this release on, no test skips: what transformers then renames or drops must fail one.
IS_EARLIER = _versions.RELEASE < (5, 27)
using = _versions.cache_argument
_EARLIER = f"transformers {transformers.__version__} is earlier than 5.27"
needs_recent_transformers = pytest.mark.skipif(IS_EARLIER, reason=_EARLIER)
# Of the tests' families, those that 5.4 has with attention of their own.
_SERVED_LATER = ["diffllama", "falcon", "moshi", "t5", "switch_transformers"]

# Each architecture takes those that its configuration has.
SETTINGS = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], VOCABULARY),
    **dict.fromkeys(["hidden_size", "d_model", "embedding_size", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 32),
    **dict.fromkeys(["moe_intermediate_size", "intermediate_size_mlp"], 16),
    **dict.fromkeys(["num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["head_dim", "d_kv", "kv_lora_rank", "q_lora_rank", "v_head_dim"], 8),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim"], 8),
    **dict.fromkeys(["sliding_window", "attention_chunk_size", "local_attention"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "rotary_dim"], 4),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok", "eos_token_id"], 2),
    **dict.fromkeys(["n_group", "topk_group", "bos_token_id"], 1),
    **dict.fromkeys(["pad_token_id", "num_kv_shared_layers"], 0),
    # Large weights make attention sharp, so that a wrong mask shows.
    **dict.fromkeys(["initializer_range", "init_std"], 0.2),
}
# The sizes of linear, latent and sparse attention.
SPECIAL_LAYERS = {
    **dict.fromkeys(["linear_head_dim", "linear_key_head_dim", "hc_lowrank", "gated_norm_rank"], 8),
    **dict.fromkeys(["index_head_dim", "indexer_head_dim", "kv_lora_rank", "linear_value_head_dim"], 16),
    **dict.fromkeys(
        ["linear_num_key_heads", "index_n_heads", "indexer_n_heads", "index_kpool", "moe_topk"], 2
    ),
    **dict.fromkeys(["linear_num_heads", "linear_num_value_heads", "index_topk", "zero_expert_num"], 4),
    **dict.fromkeys(["shared_expert_intermediate_size", "shared_experts_intermediate_size"], 16),
    **dict.fromkeys(["ffn_hidden_size", "expert_ffn_hidden_size"], 16),
    **dict.fromkeys(["num_expert_group", "num_experts_per_token", "num_layers", "indexer_kv_heads"], 1),
    **dict.fromkeys(["indexer_budget", "indexer_compress_ratio"], 4),
}


def skip_without_special_layers():
    if IS_EARLIER:
        pytest.skip(f"{_EARLIER}: hybrid models may have caches of their own")


def skip_unless_full_windows_crop():
    if IS_EARLIER:
        pytest.skip(f"{_EARLIER}, and may not crop a full window")


def skip_unless_served(config):
    if IS_EARLIER and config.model_type in _SERVED_LATER:
        pytest.skip(f"{_EARLIER}: {config.model_type} may compute attention itself")


def tiny_config(model_type, more_settings=None, **overrides):
    if IS_EARLIER and model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"{_EARLIER}, and has no {model_type}")
    default = transformers.AutoConfig.for_model(model_type)
    settings = {
        default.attribute_map.get(name, name): value
        for name, value in (SETTINGS | (more_settings or {})).items()
        if name not in overrides
        and (name in vars(default) or hasattr(default, name))
        and not isinstance(getattr(type(default), name, None), property)
    }
    return type(default)(**settings | {"decoder_start_token_id": 1} | overrides)


def tiny_t5gemma():
    """Through dictionaries, since not every release registers the configuration of its halves."""
    half = {name: SETTINGS[name] for name in SETTINGS if hasattr(transformers.T5GemmaModuleConfig(), name)}
    return tiny_config("t5gemma", encoder=half, decoder=dict(half))


def eager_and_eaves(config, auto_class=transformers.AutoModelForCausalLM):
    eaves.transformers.register()
    torch.manual_seed(0)
    eager, ours = (
        auto_class.from_config(copy.deepcopy(config), attn_implementation=name).eval()
        for name in ("eager", "eaves")
    )
    ours.load_state_dict(eager.state_dict())
    return eager, ours


def enable_checkpointing(model, reentrant):
    enable = model.gradient_checkpointing_enable if IS_EARLIER else model.activation_checkpointing_enable
    enable({"use_reentrant": reentrant})


def compiled(model, backend="aot_eager"):
    """As one graph, which torch 2.6 cannot make of a model even without eaves."""
    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=Version(torch.__version__).release >= (2, 7))


def batch(padding=None, length=11):
    """Two sequences. The first has three pad tokens on the side named, if any."""
    ids = torch.randint(3, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    if padding:
        mask[0, {"left": slice(3), "right": slice(-3, None)}[padding]] = 0
    return {"input_ids": ids, "attention_mask": mask}


def generated_logits(model, inputs, tokens=4, cache=None, **options):
    result = model.generate(
        **inputs,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options | ({} if cache is None else using(cache)),
    )
    return torch.stack(result.logits)


def assert_same(actual, expected):
    """Equal up to the f32 rounding of a few layers."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
