"""The names in peft's adapter folder."""

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
