"""The recipe. The fields' docstrings are the one source of the reference page and the JSON Schema."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool, field_validator, model_validator

from nemo_distill.recipe.contradictions import contradictions
from nemo_distill.recipe.data import Data
from nemo_distill.recipe.generation import Eval, Sampling
from nemo_distill.recipe.hardware import Hardware
from nemo_distill.recipe.loss import Loss
from nemo_distill.recipe.models import Student
from nemo_distill.recipe.nemo_run import make_serialisable
from nemo_distill.recipe.teacher import Teacher, teacher_key
from nemo_distill.recipe.values import (
    Container,
    Duration,
    InputPath,
    OneOrMore,
    OutputPath,
    Section,
    about_key,
    seconds,
)

Beta = Annotated[float, Field(ge=0, lt=1)]


BestMetric = Literal[
    "kl", "student_ce", "top1_agreement", "student_score", "student_stopped", "accuracy", "mse", "mse_to_teacher",
    "student_bits_per_byte",
]  # fmt: skip
Dtype = Literal["bf16", "fp16", "fp32"]


class Optim(Section):
    lr: float = Field(default=1e-4, ge=0)
    """AdamW's peak learning rate."""
    min_lr: float | None = Field(default=None, ge=0)
    """The rate at the last step. Default: `lr` / 10."""
    warmup_steps: int | None = Field(default=None, ge=0)
    """Steps of linear warm-up. Default: 5% of the steps."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """How the rate goes from `lr` to `min_lr` after the warm-up. `wsd` is warm-up, stable, decay."""
    decay_steps: int | None = Field(default=None, ge=1)
    """For `wsd`, the last steps, in which the rate falls linearly. Default: 20% of the steps."""
    weight_decay: float = Field(default=0.1, ge=0)
    """Decoupled weight decay. Biases and norms never decay."""
    decay_embeddings: bool = False
    """Decay the embeddings too. An untied output layer always decays."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """AdamW's two decay rates."""
    clip_grad: float = Field(default=1.0, ge=0)
    """The gradient's norm is clipped to this; 0 turns clipping off."""

    @model_validator(mode="after")
    def _decays(self) -> "Optim":
        if self.min_lr is not None and self.min_lr > self.lr:
            raise about_key("min_lr", f"is above optim.lr ({self.lr}); lower it")
        if self.decay_steps and self.schedule != "wsd":
            raise about_key("decay_steps", "applies to schedule: wsd; set that, or remove it")
        return self


class Train(Section):
    steps: int | None = Field(default=None, ge=1)
    """Optimizer steps. Give this or `epochs`."""
    epochs: float | None = Field(default=None, gt=0)
    """Passes over the training data."""
    global_batch_size: int = Field(default=32, ge=1)
    """Sequences in a step. Beyond `micro_batch_size` × data-parallel ranks, that takes gradient accumulation."""
    micro_batch_size: int = Field(default=1, ge=1)
    """Sequences that a rank works on at once. It changes speed and memory, not the result."""
    on_policy: float = Field(default=0.0, ge=0, le=1)
    """The share of a step's rows whose answer the student writes itself. Above 0, a sequence is one row."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """`auto` is bf16 where the hardware is fast at it. Optimizer state and softmaxes are always fp32."""
    accelerator: Literal["auto", "cpu", "gpu"] = "auto"
    """`auto` takes GPUs if there are any."""
    eval_every: int | None = Field(default=None, ge=1)
    """Steps between validations. Default: a tenth of the steps."""
    save_every: int | None = Field(default=None, ge=1)
    """Steps between checkpoints. Default: a tenth of the steps."""
    keep_checkpoints: int = Field(default=2, ge=1)
    """How many of the newest checkpoints stay."""
    best: BestMetric | None = None
    """A validation metric. The checkpoint that is best by it stays too, and is the one that is exported."""
    patience: int | None = Field(default=None, ge=1)
    """Early stopping: end the run after this many validations with no gain in `best`."""
    time_limit: Duration | None = None
    """Save and exit with code 75 before this much time has passed, such as `3:50:00` or `90m`."""
    recompute: Literal["none", "selective", "full"] = "none"
    """Activation checkpointing: recompute the student's attention (`selective`) or layers (`full`)."""
    layers: Literal["auto", "transformer_engine", "portable"] = "auto"
    """The layers' implementation. `auto` is Transformer Engine's on a GPU that has it, and else plain PyTorch."""

    @model_validator(mode="after")
    def _one_length(self) -> "Train":
        if self.steps is None and self.epochs is None:
            raise about_key("steps", "is required, or train.epochs")
        if self.steps and self.epochs:
            raise about_key("epochs", "cannot stand beside train.steps; set one of the two to null")
        if self.patience and not self.best:
            raise about_key("patience", "needs train.best, the metric to watch, such as kl")
        return self


class Parallel(Section):
    nodes: int = Field(default=1, ge=1)
    """Machines. More than one needs Slurm or `torchrun`."""
    devices: int | None = Field(default=None, ge=1)
    """Ranks on each machine. Default: all GPUs, or on CPU the least that the layout needs."""
    tensor: int = Field(default=1, ge=1)
    """Tensor parallelism (TP): ranks that share each layer's weights and the vocabulary."""
    pipeline: int = Field(default=1, ge=1)
    """Pipeline parallelism (PP): stages. Layers need not divide evenly."""
    virtual_pipeline: int | None = Field(default=None, ge=1)
    """Interleaved chunks on each pipeline stage."""
    context: int = Field(default=1, ge=1)
    """Context parallelism (CP): ranks that share each sequence."""
    expert: int = Field(default=1, ge=1)
    """Expert parallelism (EP): ranks that share the experts of MoE layers."""
    sequence: bool | None = None
    """Sequence parallelism. Default: on when `tensor` is above 1."""
    bucket_size: int | None = Field(default=None, ge=1)
    """Parameters in one exchange of the distributed optimizer (ZeRO-1). Default: Megatron's, 40 million or more."""
    timeout: Duration | None = None
    """How long a rank waits for the others, at the start and in any exchange. Default: `30m`."""

    @property
    def timeout_seconds(self) -> float:
        nemo_setting = os.environ.get("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC")  # which NeMo takes for its timeout
        return seconds(self.timeout or (f"{nemo_setting}s" if nemo_setting else "30m"))


class Wandb(Section):
    project: str = "nemo-distill"
    """The project that the run is logged to."""
    entity: str | None = None
    """The team or user. Default: your login's."""
    name: str | None = None
    """The run's name there. Default: the recipe's `name`."""
    group: str | None = None
    """Runs of one group, such as those of a sweep, are shown together."""
    tags: OneOrMore[Annotated[str, Field(min_length=1, max_length=64)]] = []
    """Labels to filter runs by."""
    offline: bool = False
    """Write to the run folder alone, for `wandb sync`."""


class Logging(Section):
    tensorboard: bool = True
    """Write the metrics to `tensorboard/` too."""
    wandb: Wandb | None = None
    """Send the metrics to Weights & Biases: a project's name, or a mapping."""

    @field_validator("wandb", mode="before")
    @classmethod
    def _project_alone(cls, given: Any) -> Any:
        return {"project": given} if isinstance(given, str) else given


class Slurm(Section):
    account: str | None = None
    """The account to charge."""
    partition: str | None = None
    """The partition to run in."""
    time: Duration = "04:00:00"
    """The length of one job. A run that needs more saves, and requeues itself."""
    container: Container | None = None
    """An image for pyxis. The package and every path of the recipe are mounted in it."""
    mounts: list[str] = []
    """Further mounts, as `path` or `source:target`."""
    setup: list[str] = []
    """Shell lines that run before `srun`, such as `module load cuda`."""
    options: dict[str, StrictBool | str | None] = {}
    """Further `sbatch` options by long name, such as `{qos: high, exclusive: true}`; `false` removes one of ours."""
    prepare_options: dict[str, StrictBool | str | None] = {}
    """As `options`, for the job without GPUs that downloads and tokenises first, such as `{partition: cpu}`."""
    retries: int = Field(default=3, ge=0)
    """How often the job starts again after losing a node or a rank, counted anew at each checkpoint."""

    @model_validator(mode="after")
    def _usable(self) -> "Slurm":
        for key in ("options", "prepare_options"):
            for name in getattr(self, key):
                if not re.fullmatch(r"(--)?[a-z][a-z0-9_-]*", name):
                    raise about_key(key, f"{name!r} is not the long name of an sbatch option")
        if self.mounts and not self.container:
            raise about_key("mounts", "needs slurm.container")
        return self


class Export(Section):
    hf: bool = True
    """Write `hf/`. Turn it off for a student whose shape `transformers` does not have."""
    dtype: Dtype | None = None
    """Of `hf/`, and of what is not quantised in `quantized/`. Default: the run's precision."""


class Recipe(Section):
    """Everything that defines a run."""

    name: str = Field(default="run", min_length=1)
    """The run's name. Default: the file's stem."""
    output_dir: OutputPath = ""
    """The run folder, relative to the working directory. Default: `runs/<name>`."""
    seed: int = Field(default=1234, ge=0, lt=2**32)
    """Decides the order of the data, and all random starting weights."""
    teacher: Teacher | None = None
    """Leave it out for plain fine-tuning (SFT), or when rows bring `logprobs_indices`."""
    teachers: dict[str, Teacher] | None = Field(default=None, min_length=1)
    """Several teachers by name, in place of `teacher` and each with its keys. Each row of the data names one."""
    student: Student
    """Without `weights`, `prune` or `quantize` it starts at random; `config` alone changes the teacher's shape."""
    tokenizer: InputPath | None = None
    """`hf://org/model` or a folder. Default: the teacher's, unless it has none or `cross_tokenizer` is set."""
    trust_remote_code: bool = False
    """Let a tokenizer, or a teacher that `transformers` runs, run the code that comes with it."""
    task: Literal["language_model", "single_label", "multi_label", "regression"] = "language_model"
    """What the student predicts."""
    num_labels: int | None = Field(default=None, ge=1)
    """Outputs of a classifier. Default: those of the teacher's head, or the student's, or 1 for regression."""
    data: Data
    loss: Loss = Field(default_factory=Loss)
    optim: Optim = Field(default_factory=Optim)
    train: Train
    sampling: Sampling = Field(default_factory=Sampling)
    eval: Eval = Field(default_factory=Eval)
    parallel: Parallel = Field(default_factory=Parallel)
    hardware: Hardware = Field(default_factory=Hardware)
    logging: Logging = Field(default_factory=Logging)
    slurm: Slurm = Field(default_factory=Slurm)
    export: Export = Field(default_factory=Export)

    def model_post_init(self, _context: Any) -> None:
        make_serialisable(type(self))  # A script may import NeMo-Run after this package.

    @model_validator(mode="after")
    def _sections_agree(self) -> "Recipe":
        self.output_dir = self.output_dir or os.path.abspath(os.path.join("runs", self.name))
        logits = self.loss.logits
        if self.train.on_policy and not logits.cross_tokenizer and "divergence" not in logits.model_fields_set:
            logits = logits.model_copy(update={"divergence": "reverse_kl"})
            self.loss = self.loss.model_copy(update={"logits": logits})
        if problem := next(contradictions(self), None):
            raise ValueError(problem)
        return self

    @property
    def named_teachers(self) -> dict[str, Teacher]:
        """`teachers` by name, or else `teacher` under no name."""
        return dict(sorted(self.teachers.items())) if self.teachers else {"": self.teacher} if self.teacher else {}

    @property
    def teacher_caches(self) -> dict[str, str]:
        """The path of each, by its teacher's key."""
        return {teacher_key(name): one.cache.path for name, one in self.named_teachers.items() if one.cache}

    @property
    def copies(self) -> int:
        """The places that each row takes in a global batch."""
        return self.sampling.samples if self.train.on_policy else 1

    @property
    def shown_samples(self) -> int:
        """`eval.samples`, or its default."""
        by_default = 4 if self.train.on_policy or self.eval.score else 0
        return by_default if self.eval.samples is None else self.eval.samples


make_serialisable(Recipe)  # A task imports this package as it reads its arguments.
