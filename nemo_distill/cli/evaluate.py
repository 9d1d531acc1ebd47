from typing import Annotated

import typer

from nemo_distill.cli.arguments import AsJson, Overrides, Run


def evaluate(
    run: Run,
    overrides: Overrides = None,
    as_json: AsJson = False,
    prompt: Annotated[
        list[str] | None, typer.Option(help="A prompt for both models to continue; may be repeated.")
    ] = None,
    samples: Annotated[int, typer.Option(min=0, help="Without --prompt, how many to take from the data.")] = 3,
    new_tokens: Annotated[int, typer.Option(min=1, help="The length of a continuation.")] = 32,
) -> None:
    """Score a run's student against its teacher; data.validation=PATH gives other data."""
    from nemo_distill.workflows import evaluate

    evaluate.evaluate(run, overrides or (), evaluate.Prompts(prompt or (), samples, new_tokens), as_json)
