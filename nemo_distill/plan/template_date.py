"""The day that a chat template takes for today, where a run or a teacher cache rests on one already."""

import datetime
from pathlib import Path

from nemo_distill.cache.folder import TeacherCache
from nemo_distill.data.forms import RowMaker
from nemo_distill.data.store import of_first_reader
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.data import Data
from nemo_distill.runs.continuation import has_progress
from nemo_distill.runs.folder import RunFolder


def _day_of_tokenising(recipe: Recipe, maker: RowMaker, made_next: list[Path]) -> str:
    """The first release gave a template the real date, and did not record it. The times of its files tell."""
    stores = (of_first_reader(source, maker) / "store.json" for source in recipe.data.train)
    file = next((file for file in (*stores, *made_next) if file.exists()), None)
    return datetime.date.fromtimestamp(file.stat().st_mtime).isoformat() if file else recipe.data.template_date


def with_template_date(recipe: Recipe, maker: RowMaker) -> Recipe:
    """A recipe that leaves `data.template_date` at its default takes that of its run, or else of its cache."""
    is_default = recipe.data.template_date == Data.model_fields["template_date"].default
    if not (is_default and "strftime_now" in str(maker.tokenizer.pretrained.chat_template)):
        return recipe
    folder, cache = RunFolder.of(recipe), next(iter(recipe.teacher_caches.values()), None)
    recorded = cache and TeacherCache(Path(cache), {}).recorded()
    day = recorded.get("template_date") if recorded else None
    made_next = [Path(cache) / "cache.json"] if cache and recorded else []
    if has_progress(folder):
        stored = folder.last_recipe().data
        day = stored.template_date if "template_date" in stored.model_fields_set else day
        made_next.append(folder.path / "tokenizer" / "tokenizer_config.json")
    if not made_next:
        return recipe
    dated = recipe.model_copy(deep=True)
    dated.data.template_date = day or _day_of_tokenising(recipe, maker, made_next)
    return dated
