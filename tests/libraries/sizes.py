"""A small Llama in float32."""

WIDTH, INNER, LAYERS, HEADS, SHARED_HEADS, WORDS = 256, 512, 2, 4, 2, 4000
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "float32",
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": SHARED_HEADS,
    "vocab_size": WORDS,
    "max_position_embeddings": 50_000,
    "tie_word_embeddings": True,
}
KEYS = WIDTH // HEADS * SHARED_HEADS
MATRICES = [(WIDTH, WIDTH)] * 2 + [(WIDTH, KEYS)] * 2 + [(WIDTH, INNER)] * 3  # of one layer
IN_MATRICES = LAYERS * sum(rows * columns for rows, columns in MATRICES)
PARAMETERS = IN_MATRICES + WORDS * WIDTH + (2 * LAYERS + 1) * WIDTH
CACHE_PER_TOKEN = LAYERS * 2 * KEYS * 4
