import json


def schema() -> None:
    """Print the recipe's JSON Schema, for editors."""
    from nemo_distill.recipe.reference import json_schema

    print(json.dumps(json_schema(), indent=1))
