"""TRL's SFTTrainer with LoRA, on conversations."""

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

turns = [
    [{"role": "user", "content": "Say it. " * (5 + at)}, {"role": "assistant", "content": "It is so. " * (10 + 6 * at)}]
    for at in range(24)
]
arguments = SFTConfig(
    "out", per_device_train_batch_size=4, num_train_epochs=1, gradient_checkpointing=False, report_to="none"
)
SFTTrainer(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    arguments,
    train_dataset=Dataset.from_dict({"messages": turns}),
    peft_config=LoraConfig(r=8, target_modules="all-linear"),
).train()
