"""Which validation prompts a recipe has answered, and whether its score can judge them."""

from nemo_distill.data.corpus import Corpus
from nemo_distill.data.forms import RowMaker
from nemo_distill.data.questions import Question, questions_of
from nemo_distill.data.scores import Scorer
from nemo_distill.errors import BadInput
from nemo_distill.recipe import Recipe


def choose_questions(recipe: Recipe, corpus: Corpus, maker: RowMaker, shown: int) -> list[Question]:
    """Those that `eval.score` judges, or else enough for the samples that are `shown`."""
    if not recipe.eval.score:
        return questions_of(corpus, recipe.data, maker, shown, with_reference=False) if shown else []
    scorer = Scorer(recipe.eval.score)
    questions = questions_of(corpus, recipe.data, maker, recipe.eval.rows, scorer.needs_reference)
    for question in questions or questions_of(corpus, recipe.data, maker, 1, with_reference=False):
        scorer.require_reference(question.reference, question.origin)
    if not questions:
        raise BadInput(
            "eval.score judges answers to prompts, and no validation row has a prompt; set data.validation to rows "
            "with prompts and answers, or remove eval.score"
        )
    return questions
