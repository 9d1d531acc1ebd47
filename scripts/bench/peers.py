"""NeMo's own `llm.distill`, and a plain `transformers` loop. Each function runs as one rank of our launcher."""

import dataclasses
import itertools
import time
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import nemo.lightning as nl
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from nemo.collections import llm
from nemo.collections.llm.gpt.model import base
from torch.nn.utils.rnn import pad_sequence

from nemo_distill.conversion import nemo_files, starting_points
from nemo_distill.hf.folder import HfWeights
from nemo_distill.hf.reading import read_architecture
from nemo_distill.launch.rank import open_store
from nemo_distill.portable.documents import Documents
from nemo_distill.portable.engine import has_transformer_engine
from nemo_distill.portable.layers import PackedSelfAttention, block_spec
from nemo_distill.training.peak import PeakMemory
from nemo_distill.verify.cases import LLAMA


@dataclasses.dataclass
class Measured:
    seconds: list[float] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)
    grad_norms: list[float] = dataclasses.field(default_factory=list)
    peak_memory: int = 0


def save_random(config: dict[str, Any], folder: Path) -> None:
    """A Llama of a real size with random weights, and a tokenizer that only numbers its words."""
    with torch.device("meta"):
        model: Any = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config)).to(torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for weight in model.parameters():
        weight.data.normal_(std=0.02) if weight.dim() > 1 else weight.data.fill_(1)
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(config["vocab_size"])}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), eos_token="w1")
    tokenizer.save_pretrained(folder)


def gpu_name() -> str:
    return torch.cuda.get_device_name()


def as_nemo(source: Path, to: Path, precision: str) -> None:
    """A Hugging Face folder as the checkpoint that `llm.distill` takes."""
    arch, dtype = read_architecture(source, "model"), torch.bfloat16 if precision == "bf16" else torch.float32
    starting_points.convert(HfWeights(source, arch, "model"), to)
    arch = arch.changed(other={"cross_entropy_loss_fusion": False})  # It would round gradients to bf16.
    nemo_files.write_context(to, arch, dtype, transformers.AutoTokenizer.from_pretrained(source))


class _StockCall(PackedSelfAttention):
    """Our attention, called as Megatron's GPT calls its own: on padded sequences side by side, or on packed ones."""

    def forward(self, hidden: torch.Tensor, *, rotary_pos_emb: Any, packed_seq_params: Any, **_: Any) -> Any:
        length, count = hidden.shape[:2]
        ends = packed_seq_params.cu_seqlens_q.tolist() if packed_seq_params else range(0, length * count + 1, length)
        if not hasattr(rotary_pos_emb, "ours"):  # once for all layers
            angles = torch.cat([rotary_pos_emb[: end - start, 0] for start, end in itertools.pairwise(ends)])
            first, second = angles.sin().chunk(2, -1)
            rotary_pos_emb.ours = torch.stack([angles.cos(), torch.cat([-first, second], -1)]).to(hidden.dtype)
        documents = Documents.of(list(ends), [(0, length * count)], hidden.device)
        stream = hidden.transpose(0, 1).reshape(length * count, 1, -1)
        tables = {"global": rotary_pos_emb.ours}
        output, bias = super().forward(stream, rotary_pos_emb=tables, packed_seq_params=documents)
        return output.view(count, length, -1).transpose(0, 1).contiguous(), bias


def our_layers(config: Any, **_: Any) -> Any:
    config.bias_activation_fusion = config.gradient_accumulation_fusion = True
    config.arch = LLAMA  # Our layers ask it for windows, RoPE and norms alone.
    block = block_spec(config)
    block.layer_specs[0].submodules.self_attention.module = _StockCall
    return block


def _micro_batch(rows: list[tuple[list[int], int]], packed: bool) -> dict[str, torch.Tensor]:
    """From each row's ids and the length of its prompt."""
    ids = [torch.tensor(row) for row, _ in rows]
    columns = {
        "tokens": [row[:-1] for row in ids],
        "labels": [row[1:] for row in ids],
        "position_ids": [torch.arange(len(row) - 1) for row in ids],
        "loss_mask": [(torch.arange(1, len(row)) >= prompt).float() for row, prompt in rows],
    }
    batch = {name: torch.cat(parts)[None] if packed else pad_sequence(parts, True) for name, parts in columns.items()}
    if packed:
        lengths = [len(row) - 1 for row in ids]
        batch["cu_seqlens"] = torch.tensor([[0, *itertools.accumulate(lengths), -1]], dtype=torch.int32)
        batch |= {"cu_seqlens_argmin": torch.tensor([[len(rows) + 1]]), "max_seqlen": torch.tensor([[max(lengths)]])}
    if not has_transformer_engine():
        length = batch["tokens"].shape[1]
        batch["attention_mask"] = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    return batch


class _Rows(pl.LightningDataModule):
    """A step's rows are sorted by length, and each micro-batch is padded alone: better than NeMo's own datasets do."""

    def __init__(self, rows: list[tuple[list[int], int]], batch_size: int, micro: int, packed: bool) -> None:
        super().__init__()
        steps = (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))
        rows = [row for step in steps for row in sorted(step, key=lambda row: len(row[0]))]
        self._batches: Any = [_micro_batch(rows[at : at + micro], packed) for at in range(0, len(rows), micro)]
        self.seq_length = max(batch["tokens"].shape[1] for batch in self._batches)
        self.data_sampler = nl.MegatronDataSampler(self.seq_length, 1, global_batch_size=batch_size // micro)

    def train_dataloader(self) -> Any:
        return torch.utils.data.DataLoader(self._batches, collate_fn=lambda items: items[0])


class _Watch(pl.Callback):
    def __init__(self) -> None:
        self.measured = Measured()

    def on_train_batch_start(self, *_: Any) -> None:
        self._started = time.perf_counter()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self.measured.losses.append(float(trainer.callback_metrics["reduced_train_loss"]))
        self.measured.grad_norms.append(float(trainer.callback_metrics["grad_norm"]))
        self.measured.seconds.append(time.perf_counter() - self._started)


class _Strategy(nl.MegatronStrategy):
    def setup_distributed(self) -> None:
        super().setup_distributed()
        tensor_parallel.model_parallel_cuda_manual_seed(1)


def nemo_distill(
    student: Path,
    teacher: Path,
    rows: list[list[int]],
    batch_size: int,
    precision: str,
    kd_config: Path | None,
    same_layers: bool,
    prompts: list[int] | None = None,
    micro: int = 1,
    packed: bool = False,
) -> dict[str, Any]:
    """One pass over the rows, `micro` at a time. The first `prompts` tokens of each are no targets.

    Without `same_layers`, the layers are Megatron's stock ones. With Transformer Engine they always are.
    """
    peak, on_gpu, stock = PeakMemory(), torch.cuda.is_available(), base.local_layer_spec

    def layers(config: Any, **_: Any) -> Any:
        config.use_cpu_initialization = not on_gpu
        config.bias_activation_fusion = config.bias_dropout_fusion = config.masked_softmax_fusion = False
        return our_layers(config) if same_layers else stock(config)

    if not has_transformer_engine():
        base.local_layer_spec = layers
    # In fp32 Megatron's cross-entropy overwrites the logits, which the distillation loss has yet to read.
    cross_entropy = tensor_parallel.vocab_parallel_cross_entropy
    tensor_parallel.vocab_parallel_cross_entropy = lambda logits, labels: cross_entropy(logits.clone(), labels)
    strategy = _Strategy(
        process_group_backend="nccl" if on_gpu else "gloo",
        use_gloo_process_groups=False,
        ckpt_parallel_load=False,
        ckpt_async_save=False,
        ckpt_load_strictness="log_all",
        ddp=DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True),
    )
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    trainer = nl.Trainer(
        accelerator="gpu" if on_gpu else "cpu",
        devices=1,
        strategy=strategy,
        plugins=[
            nl.MegatronMixedPrecision("bf16-mixed" if precision == "bf16" else "32", params_dtype=dtype),
            TorchElasticEnvironment(),
        ],
        max_steps=len(rows) // batch_size,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        use_distributed_sampler=False,
    )
    strategy.store = open_store()
    trainer.callbacks.append(watch := _Watch())
    llm.distill(
        student_model_path=str(student),
        teacher_model_path=str(teacher),
        data=_Rows(list(zip(rows, prompts or [0] * len(rows), strict=True)), batch_size, micro, packed),
        trainer=trainer,
        distillation_config_path=kd_config and str(kd_config),
        optim=nl.MegatronOptimizerModule(OptimizerConfig(lr=1e-4, adam_beta2=0.95, use_distributed_optimizer=True)),
        log=nl.NeMoLogger(log_dir=str(student.parent / "nemo-logs")),
    )
    return vars(watch.measured) | {"peak_memory": peak.so_far()}


def plain_loop(student: Path, teacher: Path, rows: list[list[int]], batch_size: int, precision: str) -> dict[str, Any]:
    """As one would write it: fp32 weights under autocast, full logits, and PyTorch's fused AdamW."""
    peak, measured = PeakMemory(), Measured()
    device, low = "cuda" if torch.cuda.is_available() else "cpu", precision == "bf16"
    ours: Any = transformers.AutoModelForCausalLM.from_pretrained(student, dtype=torch.float32).to(device).train()
    theirs: Any = transformers.AutoModelForCausalLM.from_pretrained(
        teacher, dtype=torch.bfloat16 if low else torch.float32
    ).to(device)
    optimizer = torch.optim.AdamW(ours.parameters(), lr=1e-4, betas=(0.9, 0.95), fused=True)
    for batch in torch.tensor(rows, device=device)[:, None, :-1].split(batch_size):
        started, total = time.perf_counter(), 0.0
        for ids in batch:
            with torch.no_grad():
                wanted = theirs(ids, use_cache=False).logits[0].float().log_softmax(-1)
            with torch.autocast(device, torch.bfloat16, enabled=low):
                given = ours(ids, use_cache=False).logits[0].float().log_softmax(-1)
            loss = F.kl_div(given, wanted, log_target=True, reduction="batchmean") / len(batch)
            loss.backward()
            total += loss.item()
        measured.grad_norms.append(torch.nn.utils.clip_grad_norm_(ours.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
        measured.losses.append(total)
        measured.seconds.append(time.perf_counter() - started)
    return vars(measured) | {"peak_memory": peak.so_far()}
