"""Any checkpoint of a run, as a plain NeMo student and a Hugging Face folder. Runs in one CPU process."""

from collections.abc import Sequence
from pathlib import Path

import torch

from nemo_distill.data.tokenizer import load_pretrained
from nemo_distill.models import lora, nemo_files, weights
from nemo_distill.models.gpt import whole_gpt
from nemo_distill.models.hf_files import write_adapter, write_hf, write_tokens
from nemo_distill.plan.job import Export


def export_student(export: Export, names: Sequence[str], to: Path) -> None:
    """`names` are those to write of `student`, `hf` and `adapter`."""
    recipe, shape = export.recipe, export.shape
    dtype = torch.bfloat16 if recipe.train.precision == "bf16" else torch.float32
    gpt, settings = whole_gpt(shape, dtype), recipe.student.lora
    if settings and export.frozen:
        weights.load_weights([gpt], export.frozen, "student.weights", vocab_size=0)
        lora.add_adapters(gpt, shape, settings, recipe.seed)
    weights.read_into(
        [entry for entry in weights.sharded_tensors([gpt]).values() if entry.data.requires_grad], export.checkpoint
    )
    trained = nemo_files.named_tensors(gpt)
    tensors = lora.merged(trained, settings) if settings else trained
    tokenizer = load_pretrained(export.tokenizer, recipe.trust_remote_code)

    if "student" in names:
        nemo_files.write_weights(to / "student", shape, tensors, "student")
        nemo_files.write_context(to / "student", shape, dtype, tokenizer)
    if "hf" in names:
        write_hf(to / "hf", shape, tensors, recipe.task, tokenizer, export.end_tokens)
    if "adapter" in names:
        assert settings
        if export.writes_base:
            write_hf(
                to / "adapter" / "base",
                shape,
                lora.without_adapters(trained),
                recipe.task,
                tokenizer,
                export.end_tokens,
            )
        (to / "adapter").mkdir(exist_ok=True)
        write_tokens(to / "adapter", shape, tokenizer, export.end_tokens)
        write_adapter(to / "adapter", *lora.as_peft(trained, shape, settings, export.base, export.revision))
