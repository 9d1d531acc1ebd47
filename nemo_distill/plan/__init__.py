"""From a recipe to a job: models, layout, data and defaults, checked before any rank starts. Needs no NeMo."""
