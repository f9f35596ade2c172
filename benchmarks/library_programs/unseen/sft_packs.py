"""SFTTrainer on plain text, in full, with checkpoints and an 8-bit optimizer."""

from datasets import Dataset
from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM
from trl import SFTConfig, SFTTrainer

model = Qwen3ForCausalLM(
    Qwen3Config(
        vocab_size=50257,
        hidden_size=768,
        intermediate_size=2048,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
)
texts = Dataset.from_dict({"text": ["Some words go here. " * (20 + at * 31 % 150) for at in range(32)]})
arguments = SFTConfig(
    "out",
    max_length=512,
    packing=True,
    packing_strategy="wrapped",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=3,
    num_train_epochs=1,
    optim="adamw_8bit",
    report_to="none",
)
SFTTrainer(
    model, arguments, train_dataset=texts, processing_class=AutoTokenizer.from_pretrained("openai-community/gpt2")
).train()
