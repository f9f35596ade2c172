"""TRL's DPOTrainer, with a reference model."""

from datasets import Dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import DPOConfig, DPOTrainer

tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2", pad_token="<|endoftext|>")
config = LlamaConfig(
    vocab_size=50257, hidden_size=512, intermediate_size=2048, num_hidden_layers=4, num_attention_heads=8
)
pairs = Dataset.from_list(
    [{"prompt": "Why? " * 30, "chosen": " Because." * (40 + 8 * at), "rejected": " No." * 60} for at in range(16)]
)
arguments = DPOConfig(
    "out", per_device_train_batch_size=4, num_train_epochs=1, gradient_checkpointing=False, report_to="none"
)
DPOTrainer(
    LlamaForCausalLM(config), LlamaForCausalLM(config), arguments, train_dataset=pairs, processing_class=tokenizer
).train()
