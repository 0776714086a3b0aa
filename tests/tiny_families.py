"""Builds any family of transformers small, and runs a tool's checks on all of them."""

import argparse
import collections
import copy
import inspect
import json
import multiprocessing
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

import eaves.transformers
from tiny_models import SETTINGS, SPECIAL_LAYERS, VOCABULARY

_MORE = {
    **dict.fromkeys(["n_embd", "emb_dim", "dim", "hidden_dim", "embed_dim", "n_inner", "d_inner", "dff"], 32),
    **dict.fromkeys(["attention_hidden_size", "lru_width", "mamba_d_ssm", "cross_attention_hidden_size"], 32),
    **dict.fromkeys(["dim_ff", "true_hidden_size", "feed_forward_size", "dense_intermediate_size"], 32),
    **dict.fromkeys(
        ["input_embedding_size", "output_embedding_size", "entity_emb_size", "embedding_dim"], 32
    ),
    **dict.fromkeys(["n_layer", "n_layers", "depth", "num_encoder_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["n_head", "n_heads", "num_heads", "num_encoder_attention_heads", "swa_num_heads"], 4),
    **dict.fromkeys(
        ["d_head", "dim_head", "kv_channels", "global_head_dim", "mamba_d_state", "state_size"], 8
    ),
    **dict.fromkeys(
        ["mamba_n_heads", "mamba_num_heads", "mamba_chunk_size", "hidden_size_per_layer_input"], 4
    ),
    **dict.fromkeys(["mamba_n_groups", "n_groups", "num_linear_key_heads"], 1),
    **dict.fromkeys(["entity_vocab_size", "unpadded_vocab_size", "decoder_vocab_size"], VOCABULARY),
    **dict.fromkeys(["top_k_experts", "num_experts_per_token", "moe_k"], 2),
    "moe_num_experts": 4,
    "num_layers": 2,
}
_SIZES = SETTINGS | SPECIAL_LAYERS | _MORE
_WIDTHS = [name for name in _SIZES if "head" in name or name in ("hidden_size", "d_model", "rotary_dim")]
_DEPTHS = ["num_hidden_layers", "num_layers", "n_layer", "n_layers"]
# A configuration's sizes depend on each other. The first of these that gives a working model counts.
_VARIANTS = [
    _SIZES | dict.fromkeys(_DEPTHS, 4),
    _SIZES | dict.fromkeys(_DEPTHS, 4) | {"num_key_value_heads": 4, "mamba_d_head": 8, "mamba_head_dim": 8},
    _SIZES | {"num_key_value_heads": 4, "head_dim": 16, "mamba_d_head": 16, "mamba_head_dim": 16},
    _SIZES | dict.fromkeys(_DEPTHS, 4) | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0},
    _SIZES | dict.fromkeys(_DEPTHS, 6) | {"head_dim": 128},
    {name: size for name, size in _SIZES.items() if name not in _DEPTHS},
    {name: size for name, size in _SIZES.items() if name not in _WIDTHS},
    {name: size for name, size in _SIZES.items() if name not in _WIDTHS + _DEPTHS},
]
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_SHARED_ATTENTION = {
    "layers_block_type": ["mamba", "hybrid"] * 2,
    "attention_hidden_size": 64,
    "num_key_value_heads": 4,
}
_OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": _HYBRID,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "is_decoder": True},
    "xmod": {"default_language": "en_XX"},
    "bailing_hybrid": _HYBRID,
    "blt": {"encoder_hash_byte_group_vocab": 64, "patch_in_forward": False, "num_hidden_layers": 2},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "kimi_linear": _HYBRID,
    "kolibri1_1": {"head_dim": 16},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_num_experts": 4},
    },
    "mobilebert": {"intra_bottleneck_size": 32, "embedding_size": 16, "initializer_range": 0.05},
    "xlstm": {
        "qk_dim_factor": 1.0,
        "hidden_size": 128,
        "embedding_dim": 128,
        "num_blocks": 2,
        "chunk_size": 4,
    },
    "zamba": _SHARED_ATTENTION | {"attention_head_dim": 16},
    "zamba2": _SHARED_ATTENTION | {"n_mamba_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
    "dots1": {"n_shared_experts": 1},
    "glm5_next_text": {"qk_rope_head_dim": 0},
}
_HEADS = ["CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"]
_MOST_PARAMETERS = 130_000_000


class Unbuildable(Exception):
    pass


def model_classes(family):
    """Those to try: none if the family takes no tokens."""
    mappings = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in _HEADS]
    names = [
        mapping[family] for mapping in (*mappings, modeling_auto.MODEL_MAPPING_NAMES) if family in mapping
    ]
    kinds = [getattr(transformers, name if isinstance(name, str) else name[0], None) for name in names]
    kinds = [kind for kind in dict.fromkeys(kinds) if issubclass(kind or object, torch.nn.Module)]
    return [kind for kind in kinds if "input_ids" in inspect.signature(kind.forward).parameters]


def _shrunk(default, sizes):
    settings = {
        default.attribute_map.get(name, name): size
        for name, size in sizes.items()
        if hasattr(type(default), name) or name in vars(default) or name in default.attribute_map
        if not isinstance(getattr(type(default), default.attribute_map.get(name, name), None), property)
        if not isinstance(vars(default).get(default.attribute_map.get(name, name)), (list, tuple, dict))
    }
    if "mrope_section" in sizes and "rope_type" in (getattr(default, "rope_parameters", None) or ()):
        rope = {name: sizes[name] for name in ("mrope_section", "partial_rotary_factor")}
        settings["rope_parameters"] = default.rope_parameters | rope
    for name in default.sub_configs:
        if isinstance(part := getattr(default, name, None), transformers.PreTrainedConfig):
            settings[name] = _shrunk(part, sizes)
    return type(default)(**settings | copy.deepcopy(_OWN.get(default.model_type, {})))


@torch.no_grad()
def build(family):
    """A model with eager attention, and the same with eaves."""
    problems = []
    for kind in model_classes(family):
        for sizes in _VARIANTS:
            try:
                config = _shrunk(kind.config_class(), sizes)
                with torch.device("meta"):
                    count = kind._from_config(
                        copy.deepcopy(config), attn_implementation="eager"
                    ).num_parameters()
                if count > _MOST_PARAMETERS:
                    raise Unbuildable(f"{count} parameters")
                eager = _random(kind, config, "eager")
                assert torch.cat([alone(eager, ids) for ids in documents([5, 7])], 1).isfinite().all()
            except Exception as error:
                problems.append(f"{type(error).__name__}: {error}")
                continue
            try:
                ours = _random(kind, config, "eaves")
            except KeyError:  # It picks its attention from a table of its own.
                ours = copy.deepcopy(eager)
                ours.set_attn_implementation("eaves")
            if ours.config._attn_implementation != "eaves":
                raise Unbuildable('transformers does not let it choose "eaves"')
            ours.load_state_dict(eager.state_dict())
            return eager, ours
    raise Unbuildable(problems[0] if problems else "it takes no tokens")


def _random(kind, config, implementation):
    torch.manual_seed(0)
    model = kind._from_config(copy.deepcopy(config), attn_implementation=implementation).float().eval()
    for weight in model.parameters():
        # Some gates and projections start at zero, which would hide what goes through them.
        if weight.is_floating_point() and not weight.any():
            weight.normal_(std=0.1)
    return model


def documents(lengths):
    ids = torch.randint(10, VOCABULARY, (1, sum(lengths)), generator=torch.Generator().manual_seed(2))
    return ids.split(lengths, 1)


def call(model, ids, **arguments):
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        arguments["decoder_input_ids"] = ids
    return model(input_ids=ids, **arguments)


def states(result):
    return result["logits"] if result.get("logits") is not None else result[0]


def alone(model, ids, **arguments):
    result = states(call(model, ids, **arguments))
    assert result.shape[:2] == ids.shape, f"a result of {list(result.shape)}"
    return result


def tool_arguments(description, families):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", default=sorted(families))
    parser.add_argument("--log", type=Path, help="adds each result to this file, and skips those that it has")
    return parser


def _outcomes(check, family):
    if not model_classes(family):
        return {}
    try:
        models = build(family)
    except Unbuildable as error:
        return {"build": f"unbuildable: {error}"}
    return check(*models)


def try_families(options, check, verdict):
    """Prints and counts the `verdict` on the outcomes of `check(eager, ours)`, for each family."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    eaves.transformers.register()

    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    known, counts = dict(map(json.loads, lines)), collections.Counter()
    # A process for each family gives its memory back.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for family in options.families:
            if family not in known:
                known[family] = pool.apply(_outcomes, (check, family))
                if options.log:
                    with options.log.open("a") as log:
                        print(json.dumps([family, known[family]]), file=log)
            if found := known[family]:
                is_wrong = any(outcome.startswith("wrong") for outcome in found.values())
                kind = "unbuildable" if "build" in found else "wrong" if is_wrong else verdict(found)
                counts[kind] += 1
                notes = [f"{case} {text[:200]!r}" for case, text in found.items() if text != "right"]
                print(f"{family:32} {kind:12}", *notes, flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{n} {kind}" for kind, n in counts.items()))
    return counts
