"""Transformers' Trainer, on a small Llama that learns to count."""

import tempfile

import task
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes))
texts = [(start + torch.arange(12)) % 32 for start in range(512)]

with tempfile.TemporaryDirectory() as directory:
    arguments = TrainingArguments(
        directory,
        max_steps=task.STEPS,
        per_device_train_batch_size=task.BATCH,
        optim="sgd",
        learning_rate=1.0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
    )
    rows = [{"input_ids": text, "labels": text} for text in texts]
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train()

if trainer.is_world_process_zero():
    task.report([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
trainer.accelerator.end_training()
