"""The reference across two tokenizers, with whole logits. It takes the buckets and the pairs as the data has them.

Shapes: n targets of the student, V a vocabulary, B buckets.
"""

import numpy as np
import torch
from torch import Tensor

from nemo_distill.data.crossing.buckets import Buckets
from nemo_distill.data.rows import Array
from nemo_distill.data.sequences import Sequence
from nemo_distill.recipe.loss import Logits


def _in_buckets(logits_nV: Tensor, buckets_V: Array, count: int) -> Tensor:
    """A twin's logits are small, so their exponentials need no shift."""
    return (logits_nV.exp() @ torch.from_numpy(buckets_V[:, None] == np.arange(count)).double()).log()


def terms(buckets: Buckets, settings: Logits, sequence: Sequence, student: Tensor, teacher: Tensor) -> list[Tensor]:
    """Each target's `logits` term, and each pair's KL. `teacher` has the logits of its own targets."""
    views = [segment.crossed.per_target for segment in sequence.segments if segment.crossed]
    previous, hosted, pair = (np.concatenate([view[name] for view in views]) for name in ("previous", "hosts", "pair"))
    labels = np.concatenate([segment.labels[segment.labels >= 0] for segment in sequence.segments])
    count, ends, temperature = buckets.student.max() + 1, np.cumsum(buckets.merged_counts), settings.temperature
    ours, theirs = _in_buckets(student, buckets.student, count), _in_buckets(teacher, buckets.teacher, count)
    found, divergences = [], [student.new_zeros(0)]
    for number, (label, before) in enumerate(zip(labels, previous, strict=True)):
        u, own = ours[number], buckets.student[label]
        if pair[number] < 0:
            found.append(u.logsumexp(0) - student[number, label])
            continue
        v = theirs[hosted[:number].sum() + pair[number]].clone()
        merged = buckets.merged[ends[before] - buckets.merged_counts[before] : ends[before]] if before >= 0 else ()
        v[[bucket for bucket in merged if bucket != own]] = -torch.inf
        p, log_q = (v / temperature).softmax(0), (u / temperature).log_softmax(0)
        kl = (torch.xlogy(p, p) - p * log_q).sum() * (temperature**2 if settings.scale_by_temperature else 1)
        found.append(kl + u[own] - student[number, label])
        divergences.append(kl[None])
    return [torch.stack(found), torch.cat(divergences)]
