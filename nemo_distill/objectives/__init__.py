"""What is minimised, and what validation reports. One file for each kind; the mathematics is in `losses/`."""

from nemo_distill.objectives.base import Objective
from nemo_distill.objectives.classification import Classification
from nemo_distill.objectives.cross_tokenizer import CrossTokenizer
from nemo_distill.objectives.language_model import LanguageModel
from nemo_distill.plan.job import Job


def build_objective(job: Job) -> Objective:
    if job.corpus.crossing:
        return CrossTokenizer(job)
    return LanguageModel(job) if job.recipe.task == "language_model" else Classification(job)
