"""The recipes that come with the package."""

from pathlib import Path

from nemo_distill.errors import BadInput, suggestion


def shipped_recipes() -> dict[str, Path]:
    """By name. A wheel holds them inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def purpose(recipe: Path) -> str:
    """The first line of a shipped recipe says what it is for."""
    return recipe.read_text().partition("\n")[0].lstrip("# ")


def copy_recipe(name: str, destination: Path | None) -> Path:
    recipes = shipped_recipes()
    source = recipes.get(name.removesuffix(".yaml"))
    if source is None:
        raise BadInput(f"no recipe is named {name!r}; {suggestion(name, recipes)}")
    destination = destination or Path()
    if destination.is_dir():
        destination /= source.name
    if destination.exists():
        raise BadInput(f"{destination} exists; give another path, or remove it")
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_text(source.read_text().replace(f"recipes/{source.name}", str(destination)))
    return destination
