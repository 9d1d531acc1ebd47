"""The names of a classifier's outputs, and which output of a student stands for which of its teacher's."""

from nemo_distill.specs.architecture import Architecture


def label_names(arch: Architecture) -> list[str] | None:
    """In the order of the outputs, if each has one."""
    names = {str(number): name for number, name in (arch.hf_settings.get("id2label") or {}).items()}
    numbers = [str(number) for number in range(arch.num_labels or 0)]
    return [names[number] for number in numbers] if names and names.keys() == set(numbers) else None


def head_order(before: Architecture, after: Architecture) -> list[int] | None:
    """For each label of `after`, its row in the head of `before`. None if no row moves, or if the head is a new one.

    A row follows its name, in whatever case. The rows whose names are gone take the places that are left, in order.
    """
    old, new = ([str(name).casefold() for name in label_names(arch) or ()] for arch in (before, after))
    if len(old) != len(new):
        return None
    named = [old.index(name) if old.count(name) == new.count(name) == 1 else None for name in new]
    left = (row for row in range(len(old)) if row not in named)
    order = [next(left) if row is None else row for row in named]
    return None if order == sorted(order) else order
