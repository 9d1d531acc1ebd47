"""Distillation losses. Needs torch alone; process groups are arguments."""

from nemo_distill.losses.adjustment import LogitAdjustment
from nemo_distill.losses.head import HeadOutput, distillation_loss
from nemo_distill.losses.sparse import SparseTargets

__all__ = ["HeadOutput", "LogitAdjustment", "SparseTargets", "distillation_loss"]
