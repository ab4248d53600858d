"""Tiny random checkpoints, written by `transformers`, with a byte-level tokenizer and a chat template."""

import torch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS = 0, 1
VOCABULARY = 300  # wider than the tokenizer's 258, and not a whole number of vocabulary leaves

SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 90,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
MIXTURE = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
VARIANTS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}},
    ),
    "yarn": ("llama", {"rope_parameters": {"rope_type": "yarn", **SCALED}}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "sliding_window": 8, "use_sliding_window": False}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "moe": ("qwen3_moe", {"head_dim": 16, "norm_topk_prob": True, **MIXTURE}),
    "moe-mixed": ("qwen3_moe", {"num_hidden_layers": 3, "mlp_only_layers": [1], **MIXTURE}),
    # Computing its KV takes longer than reading it from a disk, and vLLM's stock attention takes its heads.
    "wide": ("qwen3", {"hidden_size": 384, "intermediate_size": 2048, "head_dim": 32, "num_key_value_heads": 1}),
    "moe-wide": (
        "qwen3_moe",
        {"hidden_size": 64, "head_dim": 32, "num_hidden_layers": 3, "mlp_only_layers": [0], **MIXTURE},
    ),
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def build(name, **overrides):
    """The `transformers` model, with every tensor random: fresh norms and biases would hide a mix-up."""
    from transformers import AutoConfig, AutoModelForCausalLM

    family, options = VARIANTS[name]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **{**SHAPE, **options, **overrides}))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for key, tensor in model.named_parameters():
            tensor.normal_(1.0 if "norm" in key else 0.0, model.config.hidden_size**-0.5, generator=generator)
    return model.eval()


def tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=TEMPLATE
    )


def save(name, folder, **overrides):
    build(name, **overrides).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
