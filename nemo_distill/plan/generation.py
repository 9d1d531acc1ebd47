"""What writing answers asks of a recipe and of its data."""

from nemo_distill.data.sources import megatron_prefixes
from nemo_distill.data.survey import Survey
from nemo_distill.errors import BadInput
from nemo_distill.recipe import Recipe


def for_generate(recipe: Recipe, by: str) -> Recipe:
    """The recipe with no row held out, since `generate` answers them all."""
    if recipe.task != "language_model":
        raise BadInput(f"`generate` writes text, which task {recipe.task} does not; use a language model's recipe")
    if by == "teacher" and not recipe.named_teachers:
        raise BadInput("teacher.weights is required by `generate`; set it or teacher.url, or use --by student")
    first = recipe.data.train[0]
    for source in recipe.data.train:
        if megatron_prefixes(source, "train"):
            raise BadInput(f"{source.path}: Megatron files hold no prompts for `generate`; leave this source out")
        if source.fields != first.fields:
            raise BadInput(
                f"{first.path} and {source.path} have different `fields`, so their answers could not be read from one "
                "file; run `generate` for each, with data.train=..."
            )
    return recipe.model_copy(update={"data": recipe.data.model_copy(update={"validation": []})})


def require_prompts(survey: Survey, command: str, shows_context: bool) -> None:
    user = "`generate`" if command == "generate" else "train.on_policy"
    if survey.exact and not survey.columns["prompt"]:
        raise BadInput(
            f"{user} answers prompts, and no training row has one: text is never rewritten. Give rows with `prompt` or "
            "`messages`, or name the column in the source's `fields`, as in {prompt: text}"
        )
    has_context = survey.columns["teacher_prompt"] + survey.validation_columns["teacher_prompt"]
    if has_context and command != "generate" and not shows_context:
        raise BadInput(
            "train.on_policy cannot show the teacher a row's `context`, which reaches it through a cache; have the "
            "teacher answer first, with `nemo-distill generate`"
        )
