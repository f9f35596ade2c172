"""T5 under Seq2SeqTrainer, whose evaluation generates with beams."""

from transformers import (
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
)

tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
model = T5ForConditionalGeneration(T5Config(num_layers=3, decoder_start_token_id=0))
rows = [{"input_ids": [7] * (100 + 9 * at), "labels": [9] * (20 + 3 * at)} for at in range(32)]
arguments = Seq2SeqTrainingArguments(
    "out",
    num_train_epochs=1,
    optim="adafactor",
    predict_with_generate=True,
    generation_max_length=12,
    generation_num_beams=2,
    eval_strategy="epoch",
    report_to="none",
)
Seq2SeqTrainer(model, arguments, DataCollatorForSeq2Seq(tokenizer, model), rows, rows[:8]).train()
