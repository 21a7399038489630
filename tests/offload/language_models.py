"""Small configurations of the public models that have large tables."""

import pytest
import torch

WORDS = 64
#: The name of each model's large table.
TABLES = {"qwen4_exp": "ngram_embedding", "gemma3n": "embed_tokens_per_layer"}

_COMMON = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "eos_token_id": 1,
}
_QWEN = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "hc_lowrank"), 4),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "hc_count"), 2),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 8),
    **dict.fromkeys(("num_experts", "num_experts_per_tok", "heads_per_ngram"), 2),
    **dict.fromkeys(("indexer_n_heads", "indexer_kv_heads"), 1),
    **dict.fromkeys(("indexer_head_dim", "indexer_budget"), 8),
    "indexer_compress_ratio": 2,
    "ple_layer_ids": [1],
    "ple_embed_dim": 64,
    "ngram_vocab_size_base": 10_000,
    "split_ngram_parts": 12,
}
_GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"],
    "vocab_size_per_layer_input": 40_000,
    "hidden_size_per_layer_input": 8,
    "intermediate_size": 16,
    "num_kv_shared_layers": 0,
    "laurel_rank": 2,
    "altup_num_inputs": 2,
    "activation_sparsity_pattern": [0.0, 0.0],
}


def language_model(kind):
    transformers = pytest.importorskip("transformers")
    options = _COMMON | (_QWEN if kind == "qwen4_exp" else _GEMMA)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(f"{kind}_text", **options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # Some layers start at zero, which would cut the table off.
        for param in model.parameters():
            param += 0.05 * torch.randn_like(param)
    return model
