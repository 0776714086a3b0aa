"""Writes a Whisper model in whisper.cpp's format. conda-forge's package has no converter."""

import struct

import numpy as np
from transformers import WhisperForConditionalGeneration, WhisperProcessor
from transformers.convert_slow_tokenizer import bytes_to_unicode

NAMES = {
    "layers": "blocks",
    "self_attn_layer_norm": "attn_ln",
    "encoder_attn_layer_norm": "cross_attn_ln",
    "final_layer_norm": "mlp_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
}


def integers(*values):
    return struct.pack(f"<{len(values)}i", *values)


def write(model_name, path):
    model = WhisperForConditionalGeneration.from_pretrained(model_name).model
    processor, config = WhisperProcessor.from_pretrained(model_name), model.config
    encoder = (
        config.max_source_positions,
        config.d_model,
        config.encoder_attention_heads,
        config.encoder_layers,
    )
    decoder = (
        config.max_target_positions,
        config.d_model,
        config.decoder_attention_heads,
        config.decoder_layers,
    )
    filters = processor.feature_extractor.mel_filters.T.astype(np.float32)
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    tokens = processor.tokenizer.convert_ids_to_tokens(range(processor.tokenizer.eos_token_id))
    with path.open("wb") as file:
        file.write(b"lmgg" + integers(config.vocab_size, *encoder, *decoder, config.num_mel_bins, 1))
        file.write(integers(*filters.shape) + filters.tobytes() + integers(len(tokens)))
        file.writelines(integers(len(token)) + bytes(map(byte_of.get, token)) for token in tokens)
        for name, tensor in model.state_dict().items():
            for theirs, ours in NAMES.items():
                name = name.replace(theirs, ours)
            is_half = tensor.dim() > 1 and "positional" not in name
            values = tensor.numpy().astype(np.float16 if is_half else np.float32)
            shape = (len(values), 1) if "conv" in name and not is_half else values.shape
            file.write(
                integers(len(shape), len(name), is_half, *shape[::-1]) + name.encode() + values.tobytes()
            )
