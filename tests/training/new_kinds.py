"""A teacher, an objective and a transform from outside the package, as docs/architecture.md tells how to add them."""

import pkgutil

import numpy as np
import torch

from nemo_distill import teachers
from nemo_distill.conversion import exporting
from nemo_distill.hf.lazy import LazyTensors
from nemo_distill.losses import HeadOutput
from nemo_distill.objectives.language_model import LanguageModel
from nemo_distill.teachers.base import Teacher, annotated_targets
from nemo_distill.training import provider, train
from nemo_distill.transforms.base import StudentTransform


class SureOfFive(Teacher):
    source = "five"

    def annotate(self, batches):
        for batch in batches:
            size = len(batch.target_indices), 1
            batch.per_target |= {"indices": np.full(size, 5), "logprobs": np.zeros(size, np.float32)}

    def targets(self, batch, outputs):
        return annotated_targets(batch, "cross_entropy")


class Doubled(LanguageModel):
    def head(self, batch, student, targets, weight):
        head = super().head(batch, student, targets, 2 * weight)
        return HeadOutput(head.total, 2 * head.logits, head.lm)


class StepCounter(StudentTransform):
    """Owns a tensor that does not train, as a quantiser's scale is one."""

    def apply(self, chunk):
        self.count = chunk.decoder.final_layernorm.step_count = torch.nn.Parameter(torch.zeros(1), requires_grad=False)

    def owns(self, key):
        return key.endswith(".step_count")

    def finalize_grads(self, chunks):
        self.count += 1
        return {}

    def export(self, tensors, export, to):
        count = "decoder.final_layernorm.step_count"
        (to.parent / "count.txt").write_text(str(tensors[count].item()))
        return LazyTensors(set(tensors) - {count}, tensors.__getitem__, tensors.dtype)


def with_new_kinds(function, *arguments):
    """Makes the entries where kinds are chosen, and then calls an entrypoint."""
    teachers.TEACHERS["colocated"], train.build_objective = SureOfFive, Doubled
    provider.build_transforms = exporting.build_transforms = lambda *_: [StepCounter()]
    return pkgutil.resolve_name(function)(*arguments)
